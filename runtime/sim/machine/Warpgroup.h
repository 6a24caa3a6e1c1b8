//===- Warpgroup.h - The wgmma operations of four warps ---------*- C++ -*-===//
//
// An operation is one piece of work for the whole warpgroup: once any thread
// has waited for it, it reads shared memory no more. Kernels rely on that when
// one thread releases a stage for all.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_WARPGROUP_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_WARPGROUP_H

#include "sim/machine/Warp.h"

#include <deque>

namespace commfuse::runtime::sim {

class Warpgroup {
public:
  explicit Warpgroup(Agent agent) : agent(agent) {}

  /// Adds the warp's part of its next operation, which reads `operands` until
  /// a wait. Returns how many operations the warp has issued.
  uint64_t issue(Warp &warp, std::vector<InFlightAccess> operands);
  void commit(const Warp &warp);
  /// Suspends the warp until all but its newest `pending` groups are complete.
  void wait(Warp &warp, size_t pending);

private:
  struct Product {
    unsigned line = 0, warps = 0;
    std::vector<InFlightAccess> operands;
    /// When the first wait for it ended.
    Tick settled = kInFlight;
  };

  struct Member {
    uint64_t issued = 0, awaited = 0;
    std::deque<uint64_t> groupEnds;
  };

  Member &memberOf(const Warp &warp) {
    return members[warp.index % kWarpsPerGroup];
  }
  Product &product(uint64_t number) { return products[number - forgotten]; }
  /// Returns false if some warp has yet to issue one of the first `count`.
  bool complete(Warp &warp, uint64_t count);

  Agent agent;
  std::array<Member, kWarpsPerGroup> members;
  std::deque<Product> products;
  /// How many operations all four warps have waited for.
  uint64_t forgotten = 0;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_WARPGROUP_H
