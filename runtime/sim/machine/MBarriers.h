//===- MBarriers.h - The mbarrier objects of a block ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_MBARRIERS_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_MBARRIERS_H

#include "sim/machine/Warp.h"

namespace commfuse::runtime::sim {

/// What a phase passes to the threads that wait for it.
struct Handover {
  /// The second is only for waits at cluster scope.
  Clock always, withinCluster;
};

/// Each method faults the thread that breaks one of the manual's rules.
class MBarrier {
public:
  static constexpr unsigned kBytes = 8;

  MBarrier(Warp &warp, unsigned lane, const Place &place, uint32_t count);

  void expectBytes(Warp &warp, unsigned lane, uint32_t count);
  /// `released` passes to those who wait for this phase.
  void arrive(Warp &warp, unsigned lane, uint32_t count,
              const Handover &released);
  /// A copy that counts `bytes` off when it lands.
  void addCopy(Warp &warp, std::vector<Transfer> transfers, uint32_t bytes);
  /// Called when a wait fails, so that no copy lands before it has to.
  void landCopies(Warp &warp);

  /// Notes that a wait succeeded, and returns what it acquires.
  const Handover &acquire();

  uint64_t phase() const { return phases; }
  /// False once an ordinary store has overwritten the object.
  bool isIntact() const;
  void requireNoCopies(const Warp &warp, unsigned lane, const char *what) const;
  /// Faults if another block could still arrive after this one has exited.
  void requireNoStragglers(const Warp &warp, unsigned clusterWaits) const;
  std::string describe() const;

private:
  struct Copy {
    std::vector<Transfer> transfers;
    uint32_t bytes;
  };

  struct RemoteArrival {
    Access access;
    uint64_t phase;
    /// How often its warp had arrived at the cluster's barrier.
    unsigned clusterArrivals;
  };

  /// Completes the phase if it is due, and wakes the threads that poll.
  void noteChange(Warp &warp);

  Place place;
  Agent block;
  uint32_t expected, pending;
  int64_t pendingBytes = 0;
  uint64_t phases = 0;
  bool wasAwaited = true;
  std::vector<Copy> copies;
  Handover gathered, completed;
  /// From other blocks, in phases that nobody has waited for.
  std::vector<RemoteArrival> remoteArrivals;
  /// What the object's memory holds. It differs after every change.
  uint64_t stamp = 0;
};

class MBarriers {
public:
  void initialize(Warp &warp, unsigned lane, const Place &place,
                  uint32_t count);
  void invalidate(Warp &warp, unsigned lane, const Place &place);
  /// Faults unless there is a valid object.
  MBarrier &at(const Warp &warp, unsigned lane, const Place &place);
  /// Null if there is none.
  const MBarrier *find(const Place &place) const;

  /// `warp` is the last of its block.
  void noteBlockExit(const Warp &warp, unsigned clusterWaits) const;

private:
  std::map<const std::byte *, MBarrier> objects;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_MBARRIERS_H
