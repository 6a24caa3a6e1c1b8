//===- GpuDevice.h - A rank on a real or simulated GPU ----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_GPUDEVICE_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_GPUDEVICE_H

#include "core/Device.h"
#include "devices/cuda/Platform.h"

namespace commfuse::runtime::cuda {

std::unique_ptr<Device> createDevice(const ContextSetup &setup,
                                     Platform platform);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_GPUDEVICE_H
