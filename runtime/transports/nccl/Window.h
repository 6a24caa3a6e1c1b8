//===- Window.h - Peer memory from NCCL's symmetric windows -----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_NCCL_WINDOW_H
#define COMMFUSE_RUNTIME_TRANSPORTS_NCCL_WINDOW_H

#include "transports/nccl/Communicator.h"
#include "transports/peer/Channels.h"

namespace commfuse::runtime::cuda {

/// Memory from ncclMemAlloc, mapped into the members of one group. Destroying
/// it is not collective: the others keep their own mappings.
class Window {
public:
  /// Collective within the group.
  Window(const Gpu &gpu, Communicator &communicator, void *memory,
         size_t bytes);
  Window(const Window &) = delete;
  ~Window();

  std::vector<Address> findMembers() const;
  /// Collective within the group. `base` is for NCCL 2.28.
  Address findMulticast(Address base) const;

private:
  const Gpu &gpu;
  Communicator &communicator;
  nccl::Window window;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_NCCL_WINDOW_H
