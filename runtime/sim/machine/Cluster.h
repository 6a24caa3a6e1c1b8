//===- Cluster.h - Blocks that are resident together ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_CLUSTER_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_CLUSTER_H

#include "sim/machine/Block.h"

namespace commfuse::runtime::sim {

/// Without .reqnctapercluster, each block is a cluster of one.
class Cluster {
public:
  /// Has a block on each of `multiprocessors`.
  Cluster(Launch &launch, unsigned index,
          std::span<const unsigned> multiprocessors);

  /// Throws if the cluster waits for nothing but itself.
  Step step();
  bool isDone() const;
  void describeWaits(std::ostream &out) const;

  /// Faults the thread if there is no such block, or it has exited.
  Block &runningBlock(const Warp &warp, unsigned lane, unsigned rank);
  /// `place` is in the shared memory of one of the blocks.
  Block &ownerOf(const Place &place);

  /// The two halves of barrier.cluster.
  void arrive(Warp &warp, const Clock &released);
  void wait(Warp &warp);

  std::vector<std::unique_ptr<Block>> blocks;

private:
  Schedule &schedule;
  size_t currentBlock = Schedule::kNobody;
  /// By the parity of the barrier's round: no warp gets two rounds ahead.
  std::array<Clock, 2> gathered;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_CLUSTER_H
