//===- RemoteCalls.h - Whether machines make the same calls -----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_NCCL_REMOTECALLS_H
#define COMMFUSE_RUNTIME_TRANSPORTS_NCCL_REMOTECALLS_H

#include "transports/nccl/Communicator.h"

namespace commfuse::runtime::cuda {

/// NCCL hangs or mixes data if ranks differ in a collective. So each call
/// starts with an all-reduce of what it is, whose result the host reads later.
class RemoteCalls {
public:
  /// Collective.
  RemoteCalls(Gpu &gpu, const ContextSetup &setup,
              Communicators &communicators);

  /// If so, the stream must drain and `check` run before the next `add`.
  bool isFull() const { return added - checked == kSlots; }
  void add(CallId call);
  /// Throws if a result that has arrived shows another call. For any thread.
  void check();

  /// The all-reduce.
  const Op op;

private:
  static constexpr uint64_t kSlots = 1024;
  /// Each half of a slot holds a call's number and its negative, so that the
  /// maximum gives the highest and the lowest. Neither is ever zero.
  enum { kOwn = 0, kReduced = 2, kSlotWords = 4 };

  Gpu &gpu;
  const Directory &directory;
  Communicator &communicator;
  PinnedWords slots;
  Allocations memory;
  Address buffer;
  std::atomic<uint64_t> added = 0, checked = 0;
  std::mutex checking;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_NCCL_REMOTECALLS_H
