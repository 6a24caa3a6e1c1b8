//===- GpuTrials.h - Tuning on a GPU ----------------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_GPUTRIALS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_GPUTRIALS_H

#include "devices/cuda/GpuContext.h"
#include "tuning/Tuner.h"

namespace commfuse::runtime::cuda {

/// Collective. The device must be idle.
Tuning tuneOnGpu(GpuContext &context, const RankSetup &setup, Device &device);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_GPUTRIALS_H
