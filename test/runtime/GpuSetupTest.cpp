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
