//===- Discovery.h - Which GPUs there are -----------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_DISCOVERY_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_DISCOVERY_H

#include "devices/cuda/Driver.h"

#include <string>
#include <string_view>

namespace commfuse::runtime::cuda {

/// Throws unless `result` is success. `action` completes "cannot ...".
void check(const cu::Driver &driver, cu::Result result,
           std::string_view action);

struct GpuDescription {
  std::string name;
  int major = 0, minor = 0;
  int multiprocessors = 0;
  int sharedBytesPerBlock = 0;
  size_t maxPitch = 0;
  /// The name of a built-in target profile.
  const char *nearestTarget = nullptr;
  /// The driver's handle.
  int device = 0;
};

/// Starts the driver. Throws if there is no GPU.
int countGpus(const cu::Driver &driver);

GpuDescription describeGpu(const cu::Driver &driver, int ordinal);

/// Empty unless `target` is the built-in profile of another kind of GPU.
std::string describeMismatch(const GpuDescription &gpu,
                             std::string_view target);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_DISCOVERY_H
