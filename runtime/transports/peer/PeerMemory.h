//===- PeerMemory.h - Memory that a rank's peers reach ----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_PEER_PEERMEMORY_H
#define COMMFUSE_RUNTIME_TRANSPORTS_PEER_PEERMEMORY_H

#include "devices/cuda/Monitor.h"
#include "transports/nccl/Window.h"
#include "transports/peer/PeerAccess.h"

namespace commfuse::runtime::cuda {

/// One allocation on every rank, and how each group addresses it. Destroying it
/// is not collective: a peer's last signal may come later, so the memory stays
/// until all have let go.
class PeerMemory {
public:
  /// Groups that get no addresses, for a reason that all ranks share.
  struct Refusal {
    Groups groups;
    std::string reason;
    /// Whether NCCL takes no more calls on their communicator.
    bool spoilsCommunicator = false;
  };

  PeerMemory(const Gpu &gpu, const Platform &platform,
             const ContextSetup &setup)
      : gpu(gpu), platform(platform), setup(setup), ranges(gpu) {}
  PeerMemory(const PeerMemory &) = delete;
  ~PeerMemory();

  /// Collective. Notes in `access` if only multicast is missing.
  std::optional<Refusal> connect(const PeerNeeds &needs, size_t bytes,
                                 PeerAccess &access,
                                 Communicators &communicators,
                                 Monitor &monitor);

  Address own() const { return ownAddress; }
  const PeerAddresses &of(const Groups &groups) const {
    return addresses.at(groups);
  }

private:
  void shareInProcess(const std::set<Groups> &all, const PeerNeeds &needs,
                      size_t bytes);
  /// Collective. Reads through every pointer before any kernel writes through
  /// it.
  std::string shakeHands(const Groups &groups, Monitor &monitor);

  const Gpu &gpu;
  const Platform &platform;
  ContextSetup setup;
  /// This rank's memory, and in one process that of the others too.
  std::vector<std::shared_ptr<void>> memory;
  Address ownAddress = 0;
  std::map<Groups, Window> windows;
  /// The simulator's multicast addresses.
  Allocations ranges;
  std::map<Groups, PeerAddresses> addresses;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_PEER_PEERMEMORY_H
