//===- SimPlatform.cpp - Ranks on the simulator ---------------------------===//

#include "sim/doubles/SimPlatform.h"

#include "sim/Simulator.h"
#include "sim/doubles/BlasLtDouble.h"
#include "sim/doubles/GraphDouble.h"
#include "sim/doubles/NcclDouble.h"

namespace commfuse::runtime::doubles {

cuda::Platform createSimPlatform(const RankSetup &setup) {
  const CommfuseRankOptions &options = setup.options;
  int ranks = setup.bootstrap.size;
  if (ranks > abi::kMaxChannelMembers)
    fail("sim runs at most ", abi::kMaxChannelMembers, " ranks, not ", ranks);

  sim::Options machine{.gpus = ranks, .seed = options.simSeed};
  if (options.shareGpu) {
    machine.gpus = 1;
    // Two blocks or a whole cluster for each rank, and some to spare.
    unsigned blocks = 2;
    for (const Op &op : setup.program.manifest.ops)
      blocks = std::max(blocks, op.kernel ? op.kernel->cluster : 0);
    machine.multiprocessors = (ranks + ranks / 8 + 1) * blocks;
  }
  cuda::Platform platform{.driver = getDriverWithGraphs(),
                          .gpu = options.shareGpu ? 0 : options.rank,
                          .loadBlasLt = getBlasLt,
                          .blasWorkspaceBytes = 4096,
                          .simulator = sim::acquire(machine),
                          .describeWaits = sim::describeWaits,
                          .countersAsJson = sim::countersAsJson};
  if (options.simCollectives != COMMFUSE_SIM_COPIES && !setup.emulatesPeers()) {
    NcclModel model = defaultNcclModel;
    model.symmetricMemory &= options.simCollectives == COMMFUSE_SIM_NCCL;
    platform.loadNccl = [&api = startNccl(model)]() -> auto & { return api; };
  }
  return platform;
}

} // namespace commfuse::runtime::doubles
