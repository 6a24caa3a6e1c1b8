//===- GraphCalls.h - Whether graphs make the same NCCL calls ---*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_NCCL_GRAPHCALLS_H
#define COMMFUSE_RUNTIME_TRANSPORTS_NCCL_GRAPHCALLS_H

#include "devices/cuda/Alarm.h"
#include "transports/nccl/Communicator.h"

namespace commfuse::runtime::cuda {

/// The runtime does not see the launch of a graph that the caller has captured,
/// and NCCL mixes data if ranks differ in a collective. So in such a graph, a
/// call's first use of a communicator is an all-reduce of what the call is.
class GraphCalls {
public:
  GraphCalls(Gpu &gpu, const Alarm &alarm);

  /// Collective. Has NCCL connect the ranks, which a capture cannot.
  void warmUp(Communicator &communicator, const Op &op);

  bool isInUse() const { return isWarm; }

  void begin(CallId given) {
    call = given;
    compared.clear();
  }
  /// Enqueues work that traps if the members differ. `op` is blamed, and has
  /// the number `id`.
  void compare(Communicator &communicator, const Op &op, uint64_t id);

private:
  void launch(cu::Function kernel, uint64_t word) const;

  Gpu &gpu;
  const Alarm &alarm;
  Allocations memory;
  /// A call's number and its negative. Their maxima give both extremes.
  Address pair;
  Owned<cu::Module> module;
  cu::Function post = nullptr, check = nullptr;
  bool isWarm = false;
  CallId call{};
  std::vector<const Communicator *> compared;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_NCCL_GRAPHCALLS_H
