//===- GpuContext.h - What the programs on one GPU share --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_GPUCONTEXT_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_GPUCONTEXT_H

#include "devices/cuda/LibraryGemms.h"
#include "devices/cuda/Workspace.h"

namespace commfuse::runtime::cuda {

struct GpuContext {
  /// Collective.
  GpuContext(const ContextSetup &setup, Platform given)
      : setup(setup), platform(std::move(given)),
        gpu(platform.driver, platform.gpu), communicators(gpu, platform, setup),
        monitor(gpu, platform, setup, communicators),
        workspace(gpu, platform, setup, communicators, monitor) {}

  ContextSetup setup;
  Platform platform;
  Gpu gpu;
  Communicators communicators;
  Monitor monitor;
  Workspace workspace;
  /// These two end with the last program that uses them.
  std::weak_ptr<LibraryGemms> gemms;
  std::weak_ptr<cu::OpaqueStream> sideStream;
  /// Those that have been printed.
  std::set<std::string> warnings;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_GPUCONTEXT_H
