//===- SharedMemory.h - Memory that a host's ranks map ----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_SHAREDMEMORY_H
#define COMMFUSE_RUNTIME_CORE_SHAREDMEMORY_H

#include "core/Hosts.h"
#include "core/Posix.h"

namespace commfuse::runtime {

/// Collective. Each host has its own, which starts zeroed. It has no name, so
/// it ends with the last process that maps it, however that process ends.
Mapping mapSharedMemory(Bootstrap &bootstrap, const Hosts &hosts, size_t bytes);

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_SHAREDMEMORY_H
