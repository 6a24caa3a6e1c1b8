//===- LoadingTest.cpp - Loading a program's kernels ----------------------===//

#include "devices/cuda/Kernels.h"
#include "sim/Simulator.h"

#include <gmock/gmock.h>

namespace commfuse::runtime::cuda {
namespace {

using testing::HasSubstr;

/// The kernels of calls.mlir, on a driver that a test may change first.
struct Loading : testing::Test {
  Kernels load() {
    return {gpu, {{options, bootstrap, hosts, directory, nullptr}, program, 0}};
  }
  const schema::Kernel &getGemm() {
    const auto &steps =
        program.manifest.ops.front().schedule->alternatives.front().steps;
    auto gemm = std::ranges::find_if(steps, [](const schema::Step &step) {
      const auto *dispatch = std::get_if<schema::Dispatch>(&step.primitive);
      return dispatch && !dispatch->kernel.tensorMaps.empty();
    });
    return std::get<schema::Dispatch>(gemm->primitive).kernel;
  }

  sim::Lease lease = sim::acquire({.multiprocessors = 8});
  cu::Driver driver = sim::getDriver();
  Gpu gpu{driver, 0};
  Program program{TINY_PROGRAM_DIR "/tiny-calls.so"};
  CommfuseRankOptions options{.device = COMMFUSE_CUDA};
  Bootstrap bootstrap{0, 1, nullptr};
  Hosts hosts{bootstrap, 0};
  Directory directory;
};

TEST_F(Loading, ARefusedCubinIsReported) {
  program.cubin = {};
  EXPECT_EQ(load().whyCubinIsUnused(), "");
  program.cubin = std::as_bytes(std::span("\177ELF"));
  program.manifest.cubinArch = "sm_90a";
  EXPECT_THAT(load().whyCubinIsUnused(),
              HasSubstr("cannot load the cubin for sm_90a"));
}

TEST_F(Loading, AKernelThatWouldWaitForRegistersIsRefused) {
  Kernels kernels = load();
  kernels.loadSpinning(getGemm());
  driver.funcGetAttribute = [](int *value, cu::FunctionAttribute,
                               cu::Function) {
    *value = 160;
    return cu::Result::Success;
  };
  EXPECT_THAT([&] { kernels.loadSpinning(getGemm()); },
              testing::ThrowsMessage<Error>(HasSubstr(
                  "160 registers a thread, and would hang without 168")));
}

TEST_F(Loading, AResidentGridLeavesTheReservedMultiprocessors) {
  static unsigned blocks;
  driver.launchKernel = [](cu::Function, unsigned x, auto...) {
    blocks = x;
    return cu::Result::Success;
  };
  Kernels kernels = load();
  schema::Kernel large = getGemm();
  large.blocks = 100;
  Kernel kernel = kernels.loadSpinning(large);
  for (auto [reserved, expected] :
       {std::pair(0u, 8u), {1, 6}, {4, 4}, {99, 2}}) {
    kernel.launchResident(reserved);
    EXPECT_EQ(blocks, expected);
  }
}

} // namespace
} // namespace commfuse::runtime::cuda
