//===- Roster.h - Bounded waits between cpu ranks ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_SHM_ROSTER_H
#define COMMFUSE_RUNTIME_TRANSPORTS_SHM_ROSTER_H

#include "core/Device.h"

#include <atomic>

namespace commfuse::runtime::cpu {

/// What each rank is doing, kept in shared memory so that a wait can say who
/// holds it up.
class Roster {
public:
  struct alignas(64) Entry {
    std::atomic<pid_t> process;
    /// The rank that this one has long been waiting for, plus one.
    std::atomic<int> awaited;
    /// Likewise, a rank that has given up waiting for this one.
    std::atomic<int> givenUpBy;
    std::atomic<bool> left;
  };

  Roster(const ContextSetup &setup, Entry *entries, bool hasOwnCore);

  /// A rank's epoch, and above it the rank plus one that has given up on it.
  /// In a vote, which precedes each update of a table, giving up and arriving
  /// exclude each other. So all members pass it, or none does.
  using Counter = std::atomic<uint64_t>;

  /// Raises this rank's `counter` to `epoch`, with release order. Throws if it
  /// comes too late.
  void arrive(Counter &counter, uint32_t epoch, const Op &op) const;
  /// Waits until `peer` has done that. Throws if it takes too long, or if the
  /// peer is gone.
  void await(Counter &counter, uint32_t epoch, int peer, const Op &op);

  /// Ends the others' waits for this rank.
  void leave();

private:
  bool isGone(int peer) const;
  std::string describeChain(int peer) const;

  Entry *entries;
  int rank, ranks;
  Milliseconds timeout;
  int spins;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_SHM_ROSTER_H
