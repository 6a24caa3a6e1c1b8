//===- Cluster.cpp - Blocks that are resident together --------------------===//

#include "sim/machine/Cluster.h"

#include "sim/machine/Launch.h"

#include <algorithm>

namespace commfuse::runtime::sim {

Cluster::Cluster(Launch &launch, unsigned index,
                 std::span<const unsigned> multiprocessors)
    : schedule(launch.world.schedule) {
  for (unsigned multiprocessor : multiprocessors)
    blocks.push_back(std::make_unique<Block>(
        launch, *this, index * multiprocessors.size() + blocks.size(),
        multiprocessor));
}

Step Cluster::step() {
  Step result =
      schedule.stepOne(currentBlock, blocks.size(),
                       [&](size_t block) { return blocks[block]->step(); });
  if (result == Step::Blocked &&
      std::ranges::none_of(blocks, &Block::waitsOnOutside)) {
    std::ostringstream waits;
    describeWaits(waits);
    fail(describeDeadlock(waits.str()));
  }
  return result;
}

bool Cluster::isDone() const {
  return std::ranges::all_of(blocks, &Block::isDone);
}

void Cluster::describeWaits(std::ostream &out) const {
  for (const auto &block : blocks)
    block->describeWaits(out);
}

Block &Cluster::runningBlock(const Warp &warp, unsigned lane, unsigned rank) {
  if (rank >= blocks.size())
    warp.fault(lane, "out-of-bounds access: the cluster has only ",
               blocks.size(), " blocks");
  if (blocks[rank]->isDone())
    warp.fault(lane, "access to the shared memory of block ", rank,
               " of the cluster, which has exited");
  return *blocks[rank];
}

Block &Cluster::ownerOf(const Place &place) {
  return **std::ranges::find(blocks, place.region,
                             [](const auto &block) { return &block->shared; });
}

void Cluster::arrive(Warp &warp, const Clock &released) {
  if (warp.clusterArrivals != warp.clusterWaits)
    warp.fault(firstLane(warp.liveLanes()),
               "a second arrival at the cluster's barrier before a wait");
  gathered[warp.clusterArrivals++ % 2].join(released);
  warp.noteEffect();
}

void Cluster::wait(Warp &warp) {
  auto attempt = [this, &warp] {
    for (const auto &block : blocks)
      for (const auto &other : block->warps)
        if (other->liveLanes() && other->clusterArrivals <= warp.clusterWaits)
          return false;
    const Clock &released = gathered[warp.clusterWaits++ % 2];
    warp.updateKnowledge(warp.liveLanes(),
                         [&](Clock &known) { known.join(released); });
    return true;
  };
  warp.suspendUntil(attempt, " for the rest of its cluster to arrive");
}

} // namespace commfuse::runtime::sim
