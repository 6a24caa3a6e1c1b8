//===- ClusterInstructions.cpp - barrier.cluster and mapa -----------------===//

#include "sim/isa/Decoder.h"
#include "sim/machine/Cluster.h"
#include "sim/machine/Gpu.h"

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
  // Compilers hoist it out of branches, so a bad rank faults only when used.
  return decoder.compute(
      [](uint64_t address, uint32_t rank) {
        return mapToRank(address, std::min(rank, kMaxBlocksPerCluster));
      },
      type, kU32);
}

void addClusterInstructions(DecodeTable &table) {
  table["mapa"] = decodeMapAddress;
}

} // namespace commfuse::runtime::sim
