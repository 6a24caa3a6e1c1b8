//===- SharedMemory.h - Memory that all ranks map ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CPU_SHAREDMEMORY_H
#define COMMFUSE_RUNTIME_CPU_SHAREDMEMORY_H

#include "core/Bootstrap.h"
#include "core/Posix.h"

namespace commfuse::runtime::cpu {

/// Collective. The memory starts zeroed. It has no name, so it ends with the
/// last process that maps it, however that process ends.
Mapping mapSharedMemory(Bootstrap &bootstrap, size_t bytes);

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_CPU_SHAREDMEMORY_H
