//===- RemoteMemory.h - Read the other ranks' own memory --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_SHM_REMOTEMEMORY_H
#define COMMFUSE_RUNTIME_TRANSPORTS_SHM_REMOTEMEMORY_H

#include "core/Hosts.h"
#include "core/Operands.h"

#include <optional>
#include <sys/types.h>

namespace commfuse::runtime::cpu {

/// Linux can copy straight from another process, which saves the copy into
/// shared memory. It takes the right to trace that process.
class RemoteMemory {
public:
  /// Collective. Empty on all ranks if any cannot read a neighbour.
  static std::optional<RemoteMemory> connect(Bootstrap &bootstrap,
                                             const Hosts &hosts);

  void read(int rank, Address from, void *to, size_t bytes) const;

private:
  bool tryRead(int rank, Address from, void *to, size_t bytes) const;

  std::vector<pid_t> processes;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_SHM_REMOTEMEMORY_H
