//===- NcclTransfers.cpp - Communication in the NCCL double ---------------===//

#include "devices/cpu/Arithmetic.h"
#include "sim/doubles/GraphDouble.h"
#include "sim/doubles/NcclState.h"

#include <algorithm>
#include <set>

namespace commfuse::runtime::nccl {

using enum Result;

namespace {

std::optional<uint64_t> findArrivalTime(const Meeting &meeting, int gpu) {
  for (const auto &[rank, arrival] : meeting.arrivals)
    if (meeting.clique->gpus.at(rank) == gpu)
      return arrival.time;
  return std::nullopt;
}

/// Refuses if another GPU has called `meeting` only after a collective that
/// `gpu` has yet to call. On one stream each, the two would wait for ever.
void requireOneOrder(const Meeting &meeting, int gpu) {
  for (const auto &[id, weakClique] : getWorld().cliques) {
    std::shared_ptr<Clique> clique = weakClique.lock();
    if (!clique || std::ranges::none_of(clique->gpus, [&](auto member) {
          return member.second == gpu;
        }))
      continue;
    for (const auto &[key, skipped] : clique->open) {
      if (std::get<0>(key) != kEveryRank || findArrivalTime(*skipped, gpu))
        continue;
      for (const auto &[rank, arrival] : meeting.arrivals) {
        int otherGpu = meeting.clique->gpus.at(rank);
        require(findArrivalTime(*skipped, otherGpu).value_or(UINT64_MAX) >=
                    arrival.time,
                InvalidUsage, "GPUs ", gpu, " and ", otherGpu,
                " use two communicators in different orders");
      }
    }
  }
}

/// Calls on one route match in order.
auto routeOf(const Transfer &transfer) {
  return std::pair(transfer.sender, transfer.receiver);
}

void enqueue(const Transfer &transfer) {
  Comm comm = transfer.comm;
  require(comm->calls++ != getWorld().model.failingCall, RemoteError,
          "a link has failed");
  std::shared_ptr<Meeting> meeting = attend(transfer);
  std::shared_ptr<sim::HostTask> task = meeting->task;
  if (meeting->arrivals.size() == 1) {
    std::erase_if(comm->clique->tasks, [](auto &old) { return old.expired(); });
    comm->clique->tasks.push_back(task);
  }
  // The task gets a copy, since the meeting owns the task.
  if (meeting->isComplete() && !meeting->isMismatched)
    task->run = [compute = transfer.compute,
                 copy =
                     Meeting{.arrivals = meeting->arrivals, .task = nullptr}](
                    sim::TaskMemory &memory) { compute(copy, memory); };
  // It then awaits a part that nobody has.
  if (meeting->isComplete() &&
      (meeting->isMismatched ||
       comm->calls - 1 == getWorld().model.stallingCall))
    ++task->parts;
  const char *report = "";
  if (cu::Result result = sim::enqueueTaskPart(transfer.stream, task);
      result != cu::Result::Success) {
    sim::getDriver().getErrorString(result, &report);
    throw Refusal{UnhandledCudaError, report};
  }
}

/// A captured transfer meets its peers at each launch of the graph, and reports
/// a refusal then as an asynchronous error.
void enqueueOrCapture(const Transfer &transfer) {
  cu::CaptureStatus status;
  doubles::getDriverWithGraphs().streamIsCapturing(transfer.stream, &status);
  if (status == cu::CaptureStatus::None)
    return enqueue(transfer);
  doubles::enqueueOrCapture(transfer.stream, [transfer] {
    atSurface(transfer.comm, [&] {
      enqueue(transfer);
      return Success;
    });
    return cu::Result::Success;
  });
}

/// Joins each self-send with its receive.
void joinSelfTransfers(std::vector<Transfer> &transfers) {
  for (auto first = transfers.begin(); first != transfers.end(); ++first) {
    if (first->sender == kEveryRank || first->sender != first->receiver)
      continue;
    auto other = std::find_if(first + 1, transfers.end(), [&](Transfer &later) {
      return later.comm == first->comm && routeOf(later) == routeOf(*first) &&
             (later.input == 0) != (first->input == 0);
    });
    require(other != transfers.end() && other->signature == first->signature,
            InvalidUsage,
            "a send to oneself needs its receive in the same group");
    first->input |= other->input;
    first->result |= other->result;
    transfers.erase(other);
  }
}

/// The work reaches the streams only when the call has been polled to its end.
Result launch(std::vector<Transfer> transfers) {
  joinSelfTransfers(transfers);
  // The sends and receives of a group progress together. Tasks on a stream do
  // not, so all ranks put them in one order.
  auto pending =
      std::make_shared<std::multimap<std::pair<int, int>, Transfer>>();
  std::set<Comm> comms;
  for (const Transfer &transfer : transfers) {
    pending->emplace(routeOf(transfer), transfer);
    comms.insert(transfer.comm);
  }
  for (Comm comm : comms)
    begin(comm, [pending] {
      for (const auto &[route, transfer] : std::exchange(*pending, {}))
        enqueueOrCapture(transfer);
      return true;
    });
  return comms.empty() ? Success : InProgress;
}

Result submit(Transfer transfer) {
  if (getCallGroup().depth == 0)
    return launch({std::move(transfer)});
  getCallGroup().transfers.push_back(std::move(transfer));
  return Success;
}

ElementType toElementType(DataType type) {
  static const std::map<DataType, ElementType> kTypes = {
      {DataType::I8, ElementType::I8},    {DataType::I32, ElementType::I32},
      {DataType::I64, ElementType::I64},  {DataType::F16, ElementType::F16},
      {DataType::F32, ElementType::F32},  {DataType::F64, ElementType::F64},
      {DataType::BF16, ElementType::BF16}};
  require(kTypes.contains(type), InvalidArgument, "unknown data type");
  return kTypes.at(type);
}

Reduction toReduction(ReduceOp op) {
  static const std::map<ReduceOp, Reduction> kReductions = {
      {ReduceOp::Sum, Reduction::Sum},
      {ReduceOp::Avg, Reduction::Avg},
      {ReduceOp::Min, Reduction::Min},
      {ReduceOp::Max, Reduction::Max}};
  require(kReductions.contains(op), InvalidArgument, "unknown reduction");
  return kReductions.at(op);
}

/// What a collective computes: it reduces the inputs, or else joins them, and
/// gives each rank its own part of that, or else all of it.
struct Collective {
  void operator()(const Meeting &meeting, sim::TaskMemory &memory) const {
    size_t ranks = meeting.arrivals.size();
    size_t inputCount = scatters ? count * ranks : count;
    size_t inputBytes = inputCount * sizeOf(type);
    std::vector<const std::byte *> inputs;
    for (const auto &[rank, arrival] : meeting.arrivals)
      inputs.push_back(memory.read(arrival.input, inputBytes).data());

    std::vector<std::byte> whole;
    if (reduction) {
      whole.resize(inputBytes);
      cpu::reduce(type, *reduction, inputs, whole.data(), inputCount);
    } else {
      for (const std::byte *input : inputs)
        whole.insert(whole.end(), input, input + inputBytes);
    }
    size_t resultBytes = scatters ? whole.size() / ranks : whole.size();
    for (const auto &[rank, arrival] : meeting.arrivals)
      std::copy_n(whole.begin() + (scatters ? rank * resultBytes : 0),
                  resultBytes,
                  memory.write(arrival.result, resultBytes).begin());
  }

  size_t count;
  ElementType type;
  std::optional<Reduction> reduction;
  bool scatters;
};

Result callCollective(const char *name, const void *input, void *result,
                      size_t count, DataType type, std::optional<ReduceOp> op,
                      bool scatters, Comm comm, cu::Stream stream) {
  return atSurfaceUntilDone(comm, [&] {
    requireReady(comm);
    Collective collective{count, toElementType(type), std::nullopt, scatters};
    std::string signature =
        concat(name, " of ", count, " ", nameOf(collective.type));
    if (op) {
      collective.reduction = toReduction(*op);
      signature += concat(" with reduction ", static_cast<int>(*op));
    }
    // An empty collective is dropped without a word to the other ranks.
    if (count == 0)
      return Success;
    require(input && result, InvalidArgument, "a buffer is null");
    constexpr size_t kLargeBytes = 16;
    getWorld().usage.connections +=
        comm->connectedAlgorithms
            .emplace(name, count * sizeOf(collective.type) >= kLargeBytes)
            .second;
    return submit({comm, signature, kEveryRank, kEveryRank, toAddress(input),
                   toAddress(result), stream, collective});
  });
}

/// Only the root's input is read.
Result callBroadcast(const void *input, void *result, size_t count,
                     DataType type, int root, Comm comm, cu::Stream stream) {
  return atSurfaceUntilDone(comm, [&] {
    requireReady(comm);
    require(root >= 0 && root < comm->size(), InvalidArgument, "no such root");
    size_t bytes = count * sizeOf(toElementType(type));
    if (bytes == 0)
      return Success;
    require(result && (input || root != comm->rank), InvalidArgument,
            "a buffer is null");
    auto copy = [=](const Meeting &meeting, sim::TaskMemory &memory) {
      auto sent = memory.read(meeting.arrivals.at(root).input, bytes);
      std::vector<std::byte> whole(sent.begin(), sent.end());
      for (const auto &[rank, arrival] : meeting.arrivals)
        std::ranges::copy(whole, memory.write(arrival.result, bytes).begin());
    };
    return submit({comm, concat("broadcast of ", bytes, " bytes from ", root),
                   kEveryRank, kEveryRank, toAddress(input), toAddress(result),
                   stream, copy});
  });
}

/// One of `input` and `result` is null. An empty message is still a message.
Result callPointToPoint(const void *input, void *result, size_t count,
                        DataType type, int peer, Comm comm, cu::Stream stream) {
  return atSurfaceUntilDone(comm, [&] {
    requireReady(comm);
    require(peer >= 0 && peer < comm->size(), InvalidArgument, "no such peer");
    require(input || result, InvalidArgument, "the buffer is null");
    ElementType element = toElementType(type);
    int sender = input ? comm->rank : peer,
        receiver = input ? peer : comm->rank;
    auto copy = [=, bytes = count * sizeOf(element)](const Meeting &meeting,
                                                     sim::TaskMemory &memory) {
      if (bytes != 0)
        std::ranges::copy(
            memory.read(meeting.arrivals.at(sender).input, bytes),
            memory.write(meeting.arrivals.at(receiver).result, bytes).begin());
    };
    return submit({comm, concat("a message of ", count, " ", nameOf(element)),
                   sender, receiver, toAddress(input), toAddress(result),
                   stream, copy});
  });
}

Result groupEnd() {
  CallGroup &group = getCallGroup();
  Comm first = group.transfers.empty() ? nullptr : group.transfers[0].comm;
  return atSurfaceUntilDone(first, [&] {
    require(group.depth > 0, InvalidUsage, "no group is open");
    if (--group.depth > 0)
      return Success;
    std::vector<Transfer> transfers = std::exchange(group.transfers, {});
    for (const Transfer &transfer : transfers)
      requireReady(transfer.comm);
    return launch(std::move(transfers));
  });
}

} // namespace

std::shared_ptr<Meeting> attend(const Transfer &transfer) {
  Comm comm = transfer.comm;
  bool isCollective = transfer.sender == kEveryRank;
  std::tuple key(transfer.sender, transfer.receiver,
                 comm->sequence[routeOf(transfer)]++);
  std::shared_ptr<Meeting> &slot = comm->clique->open[key];
  if (!slot) {
    slot = std::make_shared<Meeting>(
        Meeting{comm->clique.get(), transfer.signature});
    slot->task->name = "NCCL's " + transfer.signature;
    slot->task->parts = isCollective                           ? comm->size()
                        : transfer.sender == transfer.receiver ? 1
                                                               : 2;
  }
  std::shared_ptr<Meeting> meeting = slot;
  meeting->isMismatched |= meeting->signature != transfer.signature;
  if (meeting->isMismatched && getWorld().model.refusesMismatches)
    throw Refusal{InvalidUsage,
                  concat("rank ", comm->rank, " calls ", transfer.signature,
                         " where rank ", meeting->arrivals.begin()->first,
                         " calls ", meeting->signature)};
  meeting->arrivals[comm->rank] = {++getWorld().clock, transfer.input,
                                   transfer.result};
  if (isCollective)
    requireOneOrder(*meeting, comm->gpu);
  if (meeting->isComplete())
    comm->clique->open.erase(key);
  return meeting;
}

void addTransfers(Api &api) {
  api.broadcast = callBroadcast;
  api.allGather = [](const void *input, void *result, size_t count,
                     DataType type, Comm comm, cu::Stream stream) {
    return callCollective("all-gather", input, result, count, type,
                          std::nullopt, /*scatters=*/false, comm, stream);
  };
  api.reduceScatter = [](auto input, auto result, auto count, auto type,
                         auto op, auto comm, auto stream) {
    return callCollective("reduce-scatter", input, result, count, type, op,
                          /*scatters=*/true, comm, stream);
  };
  api.allReduce = [](auto input, auto result, auto count, auto type, auto op,
                     auto comm, auto stream) {
    return callCollective("all-reduce", input, result, count, type, op,
                          /*scatters=*/false, comm, stream);
  };
  api.send = [](const void *input, auto... rest) {
    return callPointToPoint(input, nullptr, rest...);
  };
  api.recv = [](void *result, auto... rest) {
    return callPointToPoint(nullptr, result, rest...);
  };
  api.groupStart = [] {
    ++getCallGroup().depth;
    return Success;
  };
  api.groupEnd = groupEnd;
}

} // namespace commfuse::runtime::nccl
