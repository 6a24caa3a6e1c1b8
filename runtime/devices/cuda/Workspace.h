//===- Workspace.h - The memory that GPU programs share ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_WORKSPACE_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_WORKSPACE_H

#include "core/Tenants.h"
#include "core/Verdict.h"
#include "transports/peer/PeerMemory.h"

namespace commfuse::runtime::cuda {

/// Whether NCCL carries some of the alternative's data.
bool usesLibrary(const Op &op, const schema::Alternative &alternative);

/// The channels, the scratch arena and the schedules' staging memory, for
/// all programs of a context. They move when a program needs more.
class Workspace {
public:
  /// What an alternative needs and the machine lacks.
  struct Obstacle {
    enum Kind { Library, Peers, Multicast } kind;
    std::string reason;
  };

  struct Selection {
    /// Each is for larger batches than the one before, unless the op is on
    /// trial.
    std::vector<Choice> choices;
    /// Of those that would have come first.
    std::vector<Obstacle> obstacles;
  };

  Workspace(Gpu &gpu, const Platform &platform, const ContextSetup &setup,
            Communicators &communicators, Monitor &monitor);

  /// Collective. Finds out which alternatives the machine can run, and
  /// fits the memory to all programs that hold a lease.
  Lease reserve(const Manifest &manifest, const Verdicts &verdicts);
  /// Collective. Starts all channels afresh, in new memory.
  void renew();

  /// Collective. Why the machine cannot run it, if it cannot.
  std::optional<Obstacle> findObstacle(const Op &op,
                                       const schema::Alternative &alternative);

  /// Collective, until `reserve` has seen the op. Throws if none is left.
  Selection select(const Op &op, const Verdicts &verdicts);
  /// Of a selected alternative. It follows the memory when that moves.
  const Channel &find(const ChannelKey &key) const { return channels.at(key); }

  Address scratch() const { return current->scratch; }
  /// An op that does not communicate may run beside one that does.
  Address staging(const Op &op) const {
    return current->staging[op.communicates()];
  }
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
    size_t scratchBytes = 0;
    std::array<size_t, 2> stagingBytes{};
  };

  struct Memory {
    Needs fits;
    Allocations own;
    PeerMemory shared;
    Address scratch = 0;
    std::array<Address, 2> staging{};
    size_t bytes = 0;
  };

  Needs findNeeds(const Manifest &manifest, const Verdicts &verdicts);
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
