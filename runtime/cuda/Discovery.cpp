//===- Discovery.cpp - Which GPUs there are -------------------------------===//

#include "cuda/Discovery.h"

#include "core/Error.h"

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
  if (gpu.major < 8)
    fail("the GPU (", gpu.name, ") is sm_", gpu.major, gpu.minor,
         ", and commfuse needs sm_80 or newer");
  return gpu;
}

const char *findNearestTarget(const GpuDescription &gpu) {
  if (gpu.major == 8 && gpu.minor == 0)
    return "a100-sxm";
  if (gpu.major == 9)
    return gpu.name.find("H200") == std::string::npos ? "h100-sxm" : "h200-sxm";
  if (gpu.major == 10)
    return "b200";
  // The rest have graphics chips: little shared memory, and no NVSwitch.
  return "l40s-pcie";
}

} // namespace commfuse::runtime::cuda
