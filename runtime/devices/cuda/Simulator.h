//===- Simulator.h - The entry to libcommfuse_sim.so ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_SIMULATOR_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_SIMULATOR_H

#include "core/Device.h"
#include "devices/cuda/Platform.h"

namespace commfuse::runtime::cuda {

/// The simulator, with the doubles in place of NVIDIA's libraries.
struct Simulator {
  static constexpr const char *kFile = "libcommfuse_sim.so",
                              *kSymbol = "commfuseSimulator";

  Platform (*createPlatform)(const ContextSetup &);
  /// These two reach a communicator that the caller has made.
  const cu::Driver &(*getDriver)();
  const nccl::Api &(*startNccl)();
};

/// The runtime loads it on first use. Unit tests link it instead.
const Simulator &getSimulator();

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_SIMULATOR_H
