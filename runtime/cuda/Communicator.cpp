//===- Communicator.cpp - One NCCL communicator ---------------------------===//

#include "cuda/Communicator.h"

namespace commfuse::runtime::cuda {
namespace {

using nccl::Result;

/// NCCL connects ranks inside its first calls, which can take far longer than a
/// rank should wait in an op.
constexpr Milliseconds kLeastPatience = std::chrono::minutes(2);
/// A thread of NCCL's enqueues each op, which takes time with no rank missing.
constexpr Milliseconds kEnqueueTime = std::chrono::seconds(1);

bool isError(Result result) {
  return result != Result::Success && result != Result::InProgress;
}

std::string describeFailure(std::string_view action, const Op *op) {
  return concat("NCCL cannot ", action, op ? " " + op->describe() : "", ": ");
}

nccl::DataType toDataType(ElementType type) {
  using enum nccl::DataType;
  // In the order of ElementType. checkSupported keeps i16 from coming here.
  constexpr nccl::DataType kTypes[] = {F32, BF16, F16, I32, I64, F64, I8, I8};
  return kTypes[static_cast<int>(type)];
}

nccl::ReduceOp toReduceOp(Reduction reduction) {
  using enum nccl::ReduceOp;
  constexpr nccl::ReduceOp kOps[] = {Sum, Avg, Min, Max};
  return kOps[static_cast<int>(reduction)];
}

} // namespace

Communicator::Communicator(const nccl::Api &api, const RankSetup &setup,
                           const Groups &groups)
    : api(api), setup(setup), group(groups, setup.bootstrap.rank),
      comm(nullptr, api.commAbort) {
  nccl::UniqueId id{};
  if (group.index == 0)
    check(api.getUniqueId(&id), "start");
  id = setup.bootstrap.allGather(id)[group.members.front()];

  nccl::Config config{.blocking = 0};
  nccl::Comm created = nullptr;
  Result result =
      api.commInit(&created, group.size(), id, group.index, &config);
  comm.reset(created);
  check(result, "connect the ranks");
  // If a rank failed above, the others learn it here and not at the deadline.
  setup.bootstrap.barrier();
  settle("connect the ranks");
}

void Communicator::check(Result result, std::string_view action,
                         const Op *op) const {
  if (!isError(result))
    return;
  std::string_view detail = api.getLastError(get());
  fail(describeFailure(action, op), api.getErrorString(result),
       detail.empty() ? "" : concat(" (", detail, ")"));
}

Result Communicator::getState() const {
  Result state;
  Result query = api.commGetAsyncError(get(), &state);
  return query == Result::Success ? state : query;
}

void Communicator::settle(std::string_view action, const Op *op) const {
  Milliseconds patience = op && isWarm
                              ? setup.timeout() + kEnqueueTime
                              : std::max(setup.timeout(), kLeastPatience);
  for (Backoff backoff;; backoff.pause()) {
    if (Result state = getState(); state != Result::InProgress)
      return check(state, action, op);
    if (backoff.elapsed() > patience)
      fail(describeFailure(action, op), "timed out after ", patience.count(),
           " ms, waiting for ", group.describeOthers());
  }
}

void Communicator::checkHealth() const {
  if (comm)
    check(getState(), "finish a collective");
}

void Communicator::checkSupported(const Op &op) {
  if (!op.joins() && op.type == ElementType::I16)
    fail(op.describe(), ": NCCL cannot reduce i16");
}

template <typename Add>
Result Communicator::inGroup(size_t count, Add add) {
  Result status = api.groupStart();
  if (isError(status))
    return status;
  for (size_t i = 0; i < count && !isError(status); ++i)
    status = add(i);
  // A group must end even after an error.
  Result ended = api.groupEnd();
  return isError(status) ? status : ended;
}

void Communicator::complete(Result started, const Op &op) const {
  if (started == Result::Success)
    return;
  check(started, "run", &op);
  settle("run", &op);
}

void Communicator::enqueue(const Op &op, size_t chunk, Address input,
                           Address result, cu::Stream stream) {
  constexpr nccl::DataType kBytes = nccl::DataType::I8;
  auto exchange = [&](int peer) {
    Result sent = api.send(toPointer(input + peer * chunk), chunk, kBytes, peer,
                           get(), stream);
    return isError(sent) ? sent
                         : api.recv(toPointer(result + peer * chunk), chunk,
                                    kBytes, peer, get(), stream);
  };
  Result started;
  if (op.kind == OpKind::AllToAll)
    started = inGroup(group.size(), exchange);
  else if (op.joins())
    started = api.allGather(toPointer(input), toPointer(result), chunk, kBytes,
                            get(), stream);
  else
    started = api.reduceScatter(toPointer(input), toPointer(result),
                                chunk / sizeOf(op.type), toDataType(op.type),
                                toReduceOp(op.reduction), get(), stream);
  complete(started, op);
}

void Communicator::enqueueAllReduce(const OpCall &call, cu::Stream stream) {
  const Op &op = call.op;
  auto reducePart = [&](size_t part) {
    return api.allReduce(toPointer(call.peek(part)),
                         toPointer(call.sumOf(part)),
                         call.scale(op.parts[part]), toDataType(op.type),
                         toReduceOp(op.reduction), get(), stream);
  };
  complete(inGroup(op.parts.size(), reducePart), op);
}

void Communicator::enqueueGather(const Op &op, Address input, Address result,
                                 size_t bytes, cu::Stream stream) {
  complete(api.allGather(toPointer(input), toPointer(result), bytes,
                         nccl::DataType::I8, get(), stream),
           op);
}

void Communicator::enqueueMessages(const Op &op, Address outbox,
                                   std::span<const size_t> sentBytes,
                                   Address inbox,
                                   std::span<const size_t> receivedBytes,
                                   size_t stride, cu::Stream stream) {
  auto exchange = [&](int peer) {
    Result status = Result::Success;
    if (peer != group.index && sentBytes[peer] != 0)
      status = api.send(toPointer(outbox + peer * stride), sentBytes[peer],
                        nccl::DataType::I8, peer, get(), stream);
    if (peer != group.index && receivedBytes[peer] != 0 && !isError(status))
      status = api.recv(toPointer(inbox + peer * stride), receivedBytes[peer],
                        nccl::DataType::I8, peer, get(), stream);
    return status;
  };
  complete(inGroup(group.size(), exchange), op);
}

void Communicator::close() {
  check(api.commFinalize(get()), "disconnect");
  setup.bootstrap.barrier();
  settle("disconnect");
  check(api.commDestroy(comm.release()), "disconnect");
}

} // namespace commfuse::runtime::cuda
