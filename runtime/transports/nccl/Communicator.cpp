//===- Communicator.cpp - One NCCL communicator ---------------------------===//

#include "transports/nccl/Communicator.h"

#include <ranges>

namespace commfuse::runtime::cuda {
namespace {

using nccl::Result;

/// NCCL connects ranks inside its first calls, which can take far longer than a
/// rank should wait in an op.
constexpr Milliseconds kLeastPatience = std::chrono::minutes(2);
/// For a call that waits for no rank.
constexpr Milliseconds kLocalCallTime = std::chrono::seconds(2);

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

Communicator::Communicator(const Gpu &gpu, const nccl::Api &api,
                           const ContextSetup &setup, const Groups &groups)
    : api(api), group(groups, setup.bootstrap.rank), gpu(gpu), setup(setup) {
  nccl::UniqueId id{};
  if (group.index == 0)
    check(api.getUniqueId(&id), "start");
  id = setup.bootstrap.allGather(id)[group.members.front()];

  auto created = std::make_shared<nccl::Comm>();
  std::future outcome = gpu.runDetached(
      [&api, created, id, size = group.size(), rank = group.index] {
        nccl::Config config{.blocking = 1};
        return api.commInit(created.get(), size, id, rank, &config);
      });
  // One that never returns is left to its thread.
  if (outcome.wait_for(getPatience()) == std::future_status::ready)
    comm = *created;
  else
    fail(describeFailure("connect the ranks", nullptr), "timed out after ",
         getPatience().count(), " ms, waiting for ", group.describeOthers());
  try {
    settle(outcome.get(), "connect the ranks");
  } catch (const Error &) {
    abort();
    throw;
  }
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

Milliseconds Communicator::getPatience() const {
  return isWarmingUp ? std::max(setup.timeout(), kLeastPatience)
                     : setup.timeout() + kLocalCallTime;
}

void Communicator::settle(Result started, std::string_view action,
                          const Op *op) const {
  for (Backoff backoff; started == Result::InProgress; started = getState()) {
    if (backoff.elapsed() > getPatience())
      fail(describeFailure(action, op), "timed out after ",
           getPatience().count(), " ms, waiting for ", group.describeOthers());
    backoff.pause();
  }
  check(started, action, op);
}

void Communicator::awaitCall(std::string_view action,
                             std::future<Result> outcome) {
  if (outcome.wait_for(getPatience()) == std::future_status::ready)
    return settle(outcome.get(), action);
  abort();
  fail(describeFailure(action, nullptr), "timed out after ",
       getPatience().count(), " ms, waiting for ", group.describeOthers());
}

void Communicator::checkHealth() const {
  if (std::unique_lock lock{entered, std::try_to_lock}) {
    if (get())
      check(getState(), "finish a collective");
  } else if (enteredAt.load() < Clock::now() - getPatience()) {
    fail(describeFailure("enqueue a collective", nullptr), "timed out after ",
         getPatience().count(), " ms, waiting for ", group.describeOthers());
  }
}

void Communicator::abort() {
  // NCCL wants no thread to be inside, but nothing else frees one that is
  // stuck.
  std::unique_lock lock(entered, kLocalCallTime);
  // The abort stops NCCL's kernels at once, and then waits for the end of every
  // graph that holds one.
  if (nccl::Comm ended = comm.exchange(nullptr))
    gpu.runDetached([&api = api, ended] { api.commAbort(ended); })
        .wait_for(kLocalCallTime);
}

void Communicator::checkSupported(const Op &op) {
  if (!op.joins() && op.type == ElementType::I16)
    fail(op.describe(), ": NCCL cannot reduce i16");
}

template <typename Add>
void Communicator::enqueueGroup(const Op &op, size_t count, Add add) {
  std::scoped_lock lock(entered);
  nccl::Comm handle = get();
  if (!handle)
    fail(describeFailure("run", &op), "its communicator has been aborted");
  enteredAt = Clock::now();
  Result status = api.groupStart();
  if (!isError(status)) {
    for (size_t i = 0; i < count && !isError(status); ++i)
      status = add(handle, i);
    // A group must end even after an error.
    Result ended = api.groupEnd();
    status = isError(status) ? status : ended;
  }
  enteredAt = Clock::time_point::max();
  settle(status, "run", &op);
}

void Communicator::enqueue(const Op &op, size_t chunk, Address input,
                           Address result, cu::Stream stream) {
  constexpr nccl::DataType kBytes = nccl::DataType::I8;
  if (op.kind == OpKind::AllToAll)
    return enqueueGroup(op, group.size(), [&](nccl::Comm handle, int peer) {
      Result sent = api.send(toPointer(input + peer * chunk), chunk, kBytes,
                             peer, handle, stream);
      return isError(sent) ? sent
                           : api.recv(toPointer(result + peer * chunk), chunk,
                                      kBytes, peer, handle, stream);
    });
  if (op.joins())
    return enqueueGather(op, input, result, chunk, stream);
  enqueueGroup(op, 1, [&](nccl::Comm handle, size_t) {
    return api.reduceScatter(toPointer(input), toPointer(result),
                             chunk / sizeOf(op.type), toDataType(op.type),
                             toReduceOp(op.reduction), handle, stream);
  });
}

void Communicator::enqueueAllReduce(const OpCall &call, cu::Stream stream) {
  const Op &op = call.op;
  enqueueGroup(op, op.parts.size(), [&](nccl::Comm handle, size_t part) {
    return api.allReduce(toPointer(call.peek(part)),
                         toPointer(call.sumOf(part)),
                         call.scale(op.parts[part]), toDataType(op.type),
                         toReduceOp(op.reduction), handle, stream);
  });
}

void Communicator::enqueueMaxima(const Op &op, Address words, size_t count,
                                 cu::Stream stream) {
  enqueueGroup(op, 1, [&](nccl::Comm handle, size_t) {
    return api.allReduce(toPointer(words), toPointer(words), count,
                         nccl::DataType::I64, nccl::ReduceOp::Max, handle,
                         stream);
  });
}

void Communicator::enqueueGather(const Op &op, Address input, Address result,
                                 size_t bytes, cu::Stream stream) {
  enqueueGroup(op, 1, [&](nccl::Comm handle, size_t) {
    return api.allGather(toPointer(input), toPointer(result), bytes,
                         nccl::DataType::I8, handle, stream);
  });
}

void Communicator::enqueueMessages(const Op &op, Address outbox,
                                   std::span<const size_t> sentBytes,
                                   Address inbox,
                                   std::span<const size_t> receivedBytes,
                                   size_t stride, cu::Stream stream) {
  enqueueGroup(op, group.size(), [&](nccl::Comm handle, int peer) {
    Result status = Result::Success;
    if (peer != group.index && sentBytes[peer] != 0)
      status = api.send(toPointer(outbox + peer * stride), sentBytes[peer],
                        nccl::DataType::I8, peer, handle, stream);
    if (peer != group.index && receivedBytes[peer] != 0 && !isError(status))
      status = api.recv(toPointer(inbox + peer * stride), receivedBytes[peer],
                        nccl::DataType::I8, peer, handle, stream);
    return status;
  });
}

void Communicator::close() {
  isWarmingUp = true;
  awaitCall("disconnect", gpu.runDetached([&api = api, handle = get()] {
    return api.commFinalize(handle);
  }));
  check(api.commDestroy(comm.exchange(nullptr)), "disconnect");
}

Communicator &Communicators::get(const Groups &groups) {
  if (!all.contains(groups)) {
    auto created =
        std::make_shared<Communicator>(gpu, platform.loadNccl(), setup, groups);
    std::scoped_lock lock(mutex);
    all[groups] = std::move(created);
  }
  return *all.at(groups);
}

void Communicators::discard(const Groups &groups, std::string_view reason) {
  Communicator &communicator = get(groups);
  if (communicator.isInUse)
    fail(reason);
  communicator.abort();
  std::scoped_lock lock(mutex);
  all.erase(groups);
}

std::vector<std::shared_ptr<Communicator>> Communicators::list() const {
  std::scoped_lock lock(mutex);
  auto values = std::views::values(all);
  return {values.begin(), values.end()};
}

void Communicators::setWarmingUp(bool isWarmingUp) {
  for (const auto &communicator : list())
    communicator->isWarmingUp = isWarmingUp;
}

void Communicators::checkHealth() const {
  for (const auto &communicator : list())
    if (communicator->isInUse)
      communicator->checkHealth();
}

void Communicators::abort() {
  for (const auto &communicator : list())
    communicator->abort();
}

void Communicators::close() {
  for (const auto &communicator : list())
    communicator->close();
}

} // namespace commfuse::runtime::cuda
