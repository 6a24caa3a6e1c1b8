//===- CpuDevice.h - Ranks that share a machine's memory --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_CPUDEVICE_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_CPUDEVICE_H

#include "core/Device.h"

namespace commfuse::runtime::cpu {

std::unique_ptr<Device> createDevice(const ContextSetup &setup);

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_CPUDEVICE_H
