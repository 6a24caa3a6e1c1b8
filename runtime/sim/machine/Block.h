//===- Block.h - A resident thread block ------------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_BLOCK_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_BLOCK_H

#include "sim/machine/Barriers.h"
#include "sim/machine/MBarriers.h"
#include "sim/machine/Warpgroup.h"

#include <set>

namespace commfuse::runtime::sim {

class Cluster;
class Launch;

class Block {
public:
  Block(Launch &launch, Cluster &cluster, unsigned index,
        unsigned multiprocessor);

  Step step();
  bool isDone() const { return liveWarps == 0; }
  bool waitsOnOutside() const;

  void noteExit(const Warp &warp);
  /// Faults unless the warp has three others to form one with.
  Warpgroup &warpgroupOf(const Warp &warp);

  void describeWaits(std::ostream &out) const;
  std::string describePoll(const Poll &poll) const;

  Launch &launch;
  Cluster &cluster;
  const unsigned index, multiprocessor;
  const Agent agent;
  Region shared;
  Barriers barriers;
  MBarriers mbarriers;
  /// What setmaxnreg has given up, in registers for each thread of one warp.
  unsigned spareRegisters = 0;
  /// The addresses that have passed through fence.proxy.tensormap.
  std::set<uint64_t> acquiredTensorMaps;
  /// All that its exited warps knew.
  Clock learned;
  std::vector<std::unique_ptr<Warp>> warps;

private:
  std::vector<Warpgroup> warpgroups;
  size_t currentWarp = Schedule::kNobody;
  unsigned liveWarps;
  /// The most of any exited warp.
  unsigned clusterWaits = 0;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_BLOCK_H
