//===- GpuProgram.h - A program on a real or simulated GPU ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_GPUPROGRAM_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_GPUPROGRAM_H

#include "devices/cuda/GpuContext.h"
#include "tuning/Tuner.h"

namespace commfuse::runtime::cuda {

/// Collective.
std::unique_ptr<Executable> loadProgram(GpuContext &context,
                                        const RankSetup &setup, Tuning tuning);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_GPUPROGRAM_H
