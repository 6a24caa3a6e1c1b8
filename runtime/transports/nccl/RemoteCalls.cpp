//===- RemoteCalls.cpp - Whether machines make the same calls -------------===//

#include "transports/nccl/RemoteCalls.h"

#include <numeric>

namespace commfuse::runtime::cuda {

constexpr size_t kPairBytes = 2 * sizeof(uint64_t);

static Op describeComparison(int ranks) {
  Group all(ranks);
  std::iota(all.begin(), all.end(), 0);
  return {
      .name = "all_reduce", .location = "the start of a call", .groups = {all}};
}

RemoteCalls::RemoteCalls(Gpu &gpu, const ContextSetup &setup,
                         Communicators &communicators)
    : op(describeComparison(setup.bootstrap.size)), gpu(gpu),
      directory(setup.directory), communicator(communicators.get(op.groups)),
      slots(gpu, kSlots * kSlotWords), memory(gpu),
      buffer(memory.allocate(kPairBytes)) {
  communicator.isInUse = true;
  // NCCL connects the ranks now.
  gpu.clear(buffer, kPairBytes);
  communicator.enqueueMaxima(op, buffer, 2, gpu.stream());
}

void RemoteCalls::add(CallId call) {
  size_t slot = added % kSlots * kSlotWords;
  slots[slot + kOwn] = std::bit_cast<uint64_t>(call);
  slots[slot + kOwn + 1] = -std::bit_cast<uint64_t>(call);
  slots[slot + kReduced] = 0;
  slots[slot + kReduced + 1] = 0;
  ++added;
  gpu.copy(buffer, slots.onGpu(slot + kOwn), kPairBytes, gpu.stream());
  communicator.enqueueMaxima(op, buffer, 2, gpu.stream());
  gpu.copy(slots.onGpu(slot + kReduced), buffer, kPairBytes, gpu.stream());
}

void RemoteCalls::check() {
  std::scoped_lock lock(checking);
  for (; checked < added; ++checked) {
    size_t slot = checked % kSlots * kSlotWords;
    uint64_t own = slots[slot + kOwn], highest = slots[slot + kReduced],
             lowest = -slots[slot + kReduced + 1];
    if (highest == 0 || lowest == 0)
      return;
    if (highest != lowest)
      fail("the ranks are out of step: a call is of ",
           directory.describeCall(std::bit_cast<CallId>(own)),
           " on this rank, and of ",
           directory.describeCall(
               std::bit_cast<CallId>(own == highest ? lowest : highest)),
           " on another machine");
  }
}

} // namespace commfuse::runtime::cuda
