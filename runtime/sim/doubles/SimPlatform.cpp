//===- SimPlatform.cpp - Ranks on the simulator ---------------------------===//

#include "devices/cuda/Simulator.h"

#include "sim/Simulator.h"
#include "sim/doubles/BlasLtDouble.h"
#include "sim/doubles/GraphDouble.h"
#include "sim/doubles/NcclDouble.h"
#include "sim/race/HistoryMemory.h"

namespace commfuse::runtime::doubles {
namespace {

cu::Result copyRows(const cu::StridedCopy *given, cu::Stream stream) {
  cu::StridedCopy copy = *given;
  if (copy.depth != 1 ||
      copy.rowBytes > std::min(copy.from.pitch, copy.to.pitch) ||
      std::max(copy.from.pitch, copy.to.pitch) > sim::kMaxPitch)
    return cu::Result::InvalidValue;
  sim::HostTask task{.name = "strided memcpy"};
  task.run = [=](sim::TaskMemory &memory) {
    for (size_t row = 0; row < copy.rows; ++row)
      std::ranges::copy(
          memory.read(copy.from.start + row * copy.from.pitch, copy.rowBytes),
          memory.write(copy.to.start + row * copy.to.pitch, copy.rowBytes)
              .begin());
  };
  return enqueueTask(stream, task);
}

/// CUDA may start a dependent kernel early, and this never does.
cu::Result launchInOrder(const cu::LaunchConfig *config, cu::Function function,
                         void **parameters, void **extra) {
  const auto &[grid, block, sharedBytes, stream, attributes, count] = *config;
  return getDriverWithGraphs().launchKernel(
      function, grid[0], grid[1], grid[2], block[0], block[1], block[2],
      sharedBytes, stream, parameters, extra);
}

const cu::Driver &getWholeDriver() {
  static const cu::Driver whole = [] {
    cu::Driver driver = getDriverWithGraphs();
    driver.memcpy3DAsync = copyRows;
    driver.launchKernelEx = launchInOrder;
    driver.driverGetVersion = [](int *version) {
      *version = cu::kProgrammaticGraphsVersion;
      return cu::Result::Success;
    };
    return driver;
  }();
  return whole;
}

cuda::Platform createSimPlatform(const ContextSetup &setup) {
  const CommfuseRankOptions &options = setup.options;
  int ranks = setup.bootstrap.size;
  if (ranks > abi::kMaxChannelMembers)
    fail("sim runs at most ", abi::kMaxChannelMembers, " ranks, not ", ranks);

  sim::Options machine{.gpus = ranks, .seed = options.simSeed};
  if (options.shareGpu) {
    machine.gpus = 1;
    // A cluster of two blocks for each rank, and some to spare.
    machine.multiprocessors = (ranks + ranks / 8 + 1) * 2;
  }
  cuda::Platform platform{
      .driver = getWholeDriver(),
      .gpu = options.shareGpu ? 0 : options.rank,
      .loadBlasLt = getBlasLt,
      .blasWorkspaceBytes = 4096,
      .simulator = sim::acquire(machine),
      .describeWaits = sim::describeWaits,
      .countersAsJson = sim::countersAsJson,
      .historyBytes = []() -> size_t { return sim::historyBytes; },
      .stuckFor = sim::stuckFor,
      .dropWork = sim::dropWork};
  if (!options.shareGpu && !options.simWithoutMulticast)
    platform.createMulticast = sim::createMulticast;
  if (options.simCollectives != COMMFUSE_SIM_COPIES && !setup.emulatesPeers()) {
    NcclModel model = defaultNcclModel;
    model.symmetricMemory &= options.simCollectives == COMMFUSE_SIM_NCCL;
    model.multicast &= !options.simWithoutMulticast;
    if (options.simRanksPerNode != 0)
      model.ranksPerNode = options.simRanksPerNode;
    platform.loadNccl = [&api = startNccl(model)]() -> auto & { return api; };
  }
  return platform;
}

const nccl::Api &startDefaultNccl() { return startNccl(defaultNcclModel); }

} // namespace

extern "C"
    [[gnu::visibility("default")]] const cuda::Simulator commfuseSimulator = {
        createSimPlatform, sim::getDriver, startDefaultNccl};

} // namespace commfuse::runtime::doubles

const commfuse::runtime::cuda::Simulator &
commfuse::runtime::cuda::getSimulator() {
  return doubles::commfuseSimulator;
}
