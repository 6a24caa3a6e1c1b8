//===- Block.cpp - A resident thread block --------------------------------===//

#include "sim/machine/Block.h"

#include "sim/machine/Launch.h"

#include <algorithm>
#include <cstring>

namespace commfuse::runtime::sim {

Block::Block(Launch &launch, Cluster &cluster, unsigned index,
             unsigned multiprocessor)
    : launch(launch), cluster(cluster), index(index),
      multiprocessor(multiprocessor), agent(launch.stream.withBlock(index)),
      shared(kSharedWindow + kReservedSharedBytes,
             launch.kernel->staticSharedBytes + launch.shape.dynamicSharedBytes,
             launch.gpu.ordinal),
      barriers(launch.shape.warps()), liveWarps(launch.shape.warps()) {
  for (unsigned warp = 0; warp < liveWarps; ++warp)
    warps.push_back(std::make_unique<Warp>(*this, warp));
  unsigned groups = volumeOf(launch.shape.block) / kWarpSize / kWarpsPerGroup;
  for (unsigned group = 0; group < groups; ++group)
    warpgroups.emplace_back(agent.withTensorCores(group));
}

Step Block::step() {
  return launch.world.schedule.stepOne(
      currentWarp, warps.size(),
      [&](size_t warp) { return warps[warp]->step(); });
}

bool Block::waitsOnOutside() const {
  return std::ranges::any_of(warps, &Warp::waitsOnOutside);
}

void Block::noteExit(const Warp &warp) {
  learned.join(warp.knowledgeOf(kAllLanes));
  --liveWarps;
  barriers.noteWarpExit();
  clusterWaits = std::max(clusterWaits, warp.clusterWaits);
  if (isDone())
    mbarriers.noteBlockExit(warp, clusterWaits);
}

Warpgroup &Block::warpgroupOf(const Warp &warp) {
  if (warp.index / kWarpsPerGroup >= warpgroups.size())
    warp.fault(0, "the warp is not part of a whole warpgroup of 128 threads");
  return warpgroups[warp.index / kWarpsPerGroup];
}

void Block::describeWaits(std::ostream &out) const {
  for (const auto &warp : warps)
    warp->describeWaits(out);
}

std::string Block::describePoll(const Poll &poll) const {
  if (const MBarrier *mbarrier = mbarriers.find(poll.place))
    return mbarrier->describe();
  uint64_t value = 0;
  std::memcpy(&value, poll.place.data,
              std::min<size_t>(poll.bytes, sizeof(value)));
  return concat(describe(*poll.place.region, poll.place.offset()), " = ",
                value);
}

} // namespace commfuse::runtime::sim
