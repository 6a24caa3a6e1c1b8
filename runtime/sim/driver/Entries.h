//===- Entries.h - The parts of the simulated driver table ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_DRIVER_ENTRIES_H
#define COMMFUSE_RUNTIME_SIM_DRIVER_ENTRIES_H

#include "devices/cuda/Driver.h"

namespace commfuse::runtime::sim {

void addDeviceEntries(cu::Driver &driver);
void addKernelEntries(cu::Driver &driver);
void addMemoryEntries(cu::Driver &driver);
void addStreamEntries(cu::Driver &driver);
void addTensorMapEntries(cu::Driver &driver);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_DRIVER_ENTRIES_H
