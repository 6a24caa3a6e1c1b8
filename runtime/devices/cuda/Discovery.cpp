//===- Discovery.cpp - Which GPUs there are -------------------------------===//

#include "devices/cuda/Discovery.h"

#include "core/Error.h"

#include <algorithm>

namespace commfuse::runtime::cuda {

void check(const cu::Driver &driver, cu::Result result,
           std::string_view action) {
  if (result == cu::Result::Success)
    return;
  const char *text = nullptr;
  driver.getErrorString(result, &text);
  if (!text)
    fail("cannot ", action, ": CUDA error ", static_cast<int>(result));
  // These come from earlier work, whichever call happens to return them.
  if (result == cu::Result::IllegalAddress ||
      result == cu::Result::LaunchFailed)
    fail("work on the GPU failed: ", text);
  fail("cannot ", action, ": ", text);
}

int countGpus(const cu::Driver &driver) {
  check(driver, driver.init(0), "find a GPU");
  int count = 0;
  check(driver, driver.deviceGetCount(&count), "count the GPUs");
  if (count == 0)
    fail("cannot find a GPU");
  return count;
}

/// A card's bridge joins only a few GPUs, so it does not count.
static bool isOnNvLink(const cu::Driver &driver, const GpuDescription &gpu) {
  for (const char *card : {"PCIe", "PCIE", "NVL", "A30"})
    if (gpu.name.find(card) != std::string::npos)
      return false;
  // PCIe carries only some of the atomic operations.
  for (int ordinal = 0; ordinal < countGpus(driver); ++ordinal) {
    int peer = 0, hasAtomics = 1;
    check(driver, driver.deviceGet(&peer, ordinal), "open the GPU");
    if (peer != gpu.device)
      check(driver,
            driver.deviceGetP2PAttribute(&hasAtomics,
                                         cu::LinkAttribute::NativeAtomics,
                                         gpu.device, peer),
            "find the link between two GPUs");
    if (!hasAtomics)
      return false;
  }
  return true;
}

static const char *findNearestTarget(const GpuDescription &gpu, bool onNvLink) {
  if (gpu.major == 8 && gpu.minor == 0)
    return onNvLink ? "a100-sxm" : "a100-pcie";
  if (gpu.major == 9 && !onNvLink)
    return "h100-pcie";
  if (gpu.major == 9)
    return gpu.name.find("H200") == std::string::npos ? "h100-sxm" : "h200-sxm";
  if (gpu.major == 10)
    return "b200";
  // The rest have graphics chips: little shared memory, and no NVSwitch.
  return "l40s-pcie";
}

GpuDescription describeGpu(const cu::Driver &driver, int ordinal) {
  if (int count = countGpus(driver); ordinal < 0 || ordinal >= count)
    fail("there is no GPU ", ordinal, ": this machine has ", count);
  GpuDescription gpu;
  check(driver, driver.deviceGet(&gpu.device, ordinal), "open the GPU");
  char name[256] = {};
  check(driver, driver.deviceGetName(name, sizeof(name) - 1, gpu.device),
        "read the GPU's name");
  gpu.name = name;
  auto read = [&](int &value, cu::DeviceAttribute attribute) {
    check(driver, driver.deviceGetAttribute(&value, attribute, gpu.device),
          "read the GPU's attributes");
  };
  read(gpu.major, cu::DeviceAttribute::ComputeCapabilityMajor);
  read(gpu.minor, cu::DeviceAttribute::ComputeCapabilityMinor);
  read(gpu.multiprocessors, cu::DeviceAttribute::MultiprocessorCount);
  read(gpu.sharedBytesPerBlock,
       cu::DeviceAttribute::MaxSharedMemoryPerBlockOptin);
  int maxPitch = 0;
  read(maxPitch, cu::DeviceAttribute::MaxPitch);
  gpu.maxPitch = maxPitch;
  if (gpu.major < 8)
    fail("the GPU (", gpu.name, ") is sm_", gpu.major, gpu.minor,
         ", and commfuse needs sm_80 or newer");
  gpu.nearestTarget = findNearestTarget(gpu, isOnNvLink(driver, gpu));
  return gpu;
}

std::string describeMismatch(const GpuDescription &gpu,
                             std::string_view target) {
  // A user's own profile may describe anything.
  constexpr std::string_view kBuiltIn[] = {"a100-pcie", "a100-sxm", "b200",
                                           "h100-pcie", "h100-sxm", "h200-sxm",
                                           "l40s-pcie"};
  if (target == gpu.nearestTarget || !std::ranges::count(kBuiltIn, target))
    return "";
  return concat("it was planned for ", target, ", and ", gpu.name,
                " is nearest to ", gpu.nearestTarget);
}

} // namespace commfuse::runtime::cuda
