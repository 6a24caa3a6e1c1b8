//===- ClusterInstructions.cpp - barrier.cluster and mapa -----------------===//

#include "sim/isa/Decoder.h"
#include "sim/machine/Cluster.h"

namespace commfuse::runtime::sim {

Action decodeClusterBarrier(Decoder &decoder) {
  bool waits = decoder.takeOne({"arrive", "wait"});
  bool relaxed = !waits && decoder.take("relaxed");
  if (!relaxed)
    decoder.take(waits ? "acquire" : "release");
  decoder.instruction.meetsAnywhere = !decoder.take("aligned");
  decoder.gatherWarp();
  return [=](Warp &warp, LaneMask lanes) {
    if (waits)
      return warp.block.cluster.wait(warp);
    Clock released = relaxed ? Clock() : warp.pastOf(lanes);
    forEachLane(relaxed ? lanes : 0, [&](unsigned lane) {
      released.join(warp.threads[lane].order.fenced[int(Scope::Cluster)]);
    });
    warp.block.cluster.arrive(warp, released);
  };
}

static Action decodeMapAddress(Decoder &decoder) {
  Space space = decoder.takeSpace();
  decoder.require(space == Space::Generic ||
                  decoder.instruction.reachesCluster);
  Type type = decoder.takeType();
  Reg target = decoder.result(), address = decoder.source(type),
      rank = decoder.source(kU32);
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      uint32_t chosen = warp[rank][lane];
      warp.block.cluster.requireRank(warp, lane, chosen);
      warp[target][lane] = mapToRank(warp[address][lane], chosen);
    });
  };
}

void addClusterInstructions(DecodeTable &table) {
  table["mapa"] = decodeMapAddress;
}

} // namespace commfuse::runtime::sim
