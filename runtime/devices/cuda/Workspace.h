//===- Workspace.h - The memory that GPU programs share ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_WORKSPACE_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_WORKSPACE_H

#include "core/Tenants.h"
#include "transports/peer/PeerMemory.h"

namespace commfuse::runtime::cuda {

/// The channels, the scratch arena and the libraries' intermediate buffer, for
/// all programs of a context. They move when a program needs more.
class Workspace {
public:
  Workspace(Gpu &gpu, const Platform &platform, const ContextSetup &setup,
            Communicators &communicators, Monitor &monitor);

  /// Collective. Finds out which of the program's ops can have channels, and
  /// fits the memory to all programs that hold a lease.
  Lease reserve(const Manifest &manifest);

  /// These two are for the ops of such programs. The first is null if the op
  /// has no channel, and follows the memory when that moves.
  const Channel *find(const Op &op);
  /// Null unless it wants one.
  const PeerAccess::Reach *findReach(const Op &op);

  Address scratch() const { return current->scratch; }
  Address intermediate() const { return current->intermediate; }
  size_t bytes() const { return current->bytes; }

  /// Keeps the memory where it is, for a graph that has its addresses.
  Lease pin() const { return current; }

private:
  struct Needs {
    void include(const Needs &other);
    /// Makes each size that exceeds `before` at least twice that.
    void outgrow(const Needs &before);
    bool operator==(const Needs &) const = default;

    PeerNeeds peers;
    size_t scratchBytes = 0, intermediateBytes = 0;
  };

  struct Memory {
    Needs fits;
    Allocations own;
    PeerMemory shared;
    Address scratch = 0, intermediate = 0;
    size_t bytes = 0;
  };

  bool wantsChannel(const Op &op) const;
  bool getsChannel(const Op &op);
  Needs findNeeds(const Manifest &manifest);
  /// Collective. Whether a graph holds the current memory.
  bool isPinned();
  /// Collective. Changes nothing unless it succeeds on all ranks.
  std::optional<PeerMemory::Refusal> rebuild(const Needs &needs);

  Gpu &gpu;
  const Platform &platform;
  ContextSetup setup;
  Communicators &communicators;
  Monitor &monitor;
  PeerAccess access;
  std::shared_ptr<Memory> current;
  /// Those that were current once.
  std::vector<std::weak_ptr<Memory>> history;
  std::map<ChannelKey, Channel> channels;
  Tenants<Needs> tenants;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_WORKSPACE_H
