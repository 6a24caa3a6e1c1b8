//===- GpuSetupTest.cpp - GPUs and drivers that are not as planned --------===//

#include "Rig.h"

#include "devices/cuda/Kernels.h"
#include "devices/cuda/LibraryGemms.h"
#include "devices/cuda/SharedLibrary.h"
#include "sim/doubles/BlasLtDouble.h"
#include "sim/doubles/GraphDouble.h"

#include <cstring>
#include <dlfcn.h>
#include <gmock/gmock.h>

namespace commfuse::runtime::cuda {
namespace {

using testing::HasSubstr;

GpuDescription describeAs(const char *name, bool linksHaveAtomics) {
  static const char *givenName;
  static bool hasAtomics;
  givenName = name;
  hasAtomics = linksHaveAtomics;
  sim::Lease lease = sim::acquire({.gpus = 2});
  cu::Driver driver = sim::getDriver();
  driver.deviceGetName = [](char *to, int capacity, int) {
    std::strncpy(to, givenName, capacity);
    return cu::Result::Success;
  };
  driver.deviceGetP2PAttribute = [](int *value, cu::LinkAttribute, int, int) {
    *value = hasAtomics;
    return cu::Result::Success;
  };
  return describeGpu(driver, 0);
}

TEST(Discovery, GpusOnPcieGetAProfileOfTheirOwn) {
  EXPECT_STREQ(describeAs("NVIDIA H100 80GB HBM3", true).nearestTarget,
               "h100-sxm");
  EXPECT_STREQ(describeAs("NVIDIA H200", true).nearestTarget, "h200-sxm");
  EXPECT_STREQ(describeAs("NVIDIA H100 80GB HBM3", false).nearestTarget,
               "h100-pcie");
  EXPECT_STREQ(describeAs("NVIDIA H100 PCIe", false).nearestTarget,
               "h100-pcie");
  EXPECT_STREQ(describeAs("NVIDIA H200 NVL", true).nearestTarget, "h100-pcie");
}

TEST(Discovery, ABuiltInProfileOfAnotherGpuIsReported) {
  GpuDescription gpu = describeAs("NVIDIA H100 PCIe", false);
  EXPECT_EQ(describeMismatch(gpu, "h100-sxm"),
            "it was planned for h100-sxm, and NVIDIA H100 PCIe is nearest to "
            "h100-pcie");
  EXPECT_EQ(describeMismatch(gpu, "h100-pcie"), "");
  EXPECT_EQ(describeMismatch(gpu, "mine"), "");
}

/// The released program's kernels, on a driver that a test may change first.
struct Loading : testing::Test {
  Kernels load() {
    return {gpu, {{options, bootstrap, hosts, directory, nullptr}, program, 0}};
  }
  const KernelSpec &getGemm() { return *program.manifest.ops.front().kernel; }

  sim::Lease lease = sim::acquire({.multiprocessors = 8});
  cu::Driver driver = sim::getDriver();
  Gpu gpu{driver, 0};
  Program program{RELEASED_PROGRAM};
  CommfuseRankOptions options{.device = COMMFUSE_CUDA};
  Bootstrap bootstrap{0, 1, nullptr};
  Hosts hosts{bootstrap, 0};
  Directory directory;
};

TEST_F(Loading, ARefusedCubinIsReported) {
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
  KernelSpec large = getGemm();
  large.grid[0] = 100;
  Kernel kernel = kernels.loadSpinning(large);
  for (auto [reserved, expected] :
       {std::pair(0u, 8u), {1, 6}, {4, 4}, {99, 2}}) {
    kernel.launchResident(reserved);
    EXPECT_EQ(blocks, expected);
  }
}

TEST(VirtualRanks, NewBatchesLoadNoKernelAndUseNoLargeCluster) {
  sim::Lease lease = sim::acquire({.multiprocessors = 17});
  Gpu gpu(doubles::getDriverWithGraphs(), 0);
  Allocations memory(gpu);
  GemmOperands operands{memory.allocate(256), memory.allocate(256), 0,
                        memory.allocate(256)};
  auto countLoadsAndLargeClusters = [&](int sharers) {
    LibraryGemms gemms(gpu, doubles::getBlasLt(), 4096, sharers);
    gemms.run({.m = 4, .n = 2, .k = 2}, operands);
    int loaded = doubles::loadedKernels,
        large = doubles::productsInLargeClusters;
    gemms.run({.m = 3, .n = 2, .k = 2}, operands);
    EXPECT_EQ(gpu.driver.streamQuery(gpu.stream()), cu::Result::Success);
    return std::pair(doubles::loadedKernels - loaded,
                     doubles::productsInLargeClusters - large);
  };
  EXPECT_EQ(countLoadsAndLargeClusters(1), std::pair(1, 1));
  EXPECT_EQ(countLoadsAndLargeClusters(4), std::pair(0, 0));
  // The three others have four each.
  EXPECT_EQ(doubles::targetedMultiprocessors, 5);
}

TEST(Copies, TakeAnyPitch) {
  constexpr size_t kPitch = 2 * sim::kMaxPitch;
  sim::Rig rig;
  cu::Driver driver = sim::getDriver();
  driver.memcpy3DAsync = [](auto...) { return cu::Result::InvalidValue; };
  Gpu gpu(driver, 0);
  std::vector<char> rows(2 * kPitch, 'a');
  rows[kPitch] = 'b';
  Address from = rig.upload(0, rows), to = rig.allocate(0, 2);
  gpu.copyRows(to, 1, from, kPitch, 1, 2);
  ASSERT_EQ(driver.streamQuery(gpu.stream()), cu::Result::Success);
  EXPECT_THAT(rig.download<char>(to, 2), testing::ElementsAre('a', 'b'));
}

TEST(SharedLibraries, OneThatIsLoadedComesFirst) {
  void *older = dlopen(TINY_PROGRAM_DIR "/tiny-other.so", RTLD_NOW);
  SharedLibrary library("a library", {TINY_PROGRAM_DIR "/tiny-cpu.so",
                                      TINY_PROGRAM_DIR "/tiny-other.so"});
  void (*entry)() = nullptr;
  library.bind(entry, "project");
  EXPECT_EQ(reinterpret_cast<void *>(entry), dlsym(older, "project"));
}

} // namespace
} // namespace commfuse::runtime::cuda
