//===- AsyncCopies.h - Copies that land as late as allowed ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_ASYNCCOPIES_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_ASYNCCOPIES_H

#include "sim/machine/World.h"

namespace commfuse::runtime::sim {

/// An access that counts as under way from its issue until a wait.
class InFlightAccess {
public:
  InFlightAccess() = default;
  /// Checks `access` now, given what its thread knows.
  InFlightAccess(World &world, Place place, unsigned bytes, Access access,
                 const Clock &known);

  /// From now on it counts as done by its thread.
  void settle(const World &world) { settleAs(world, access.agent); }
  void settleAs(const World &world, Agent agent);

  Place place;
  unsigned bytes = 0;

private:
  Access access = {};
};

/// Copies `source` and fills the rest of `target` with zeros.
struct Transfer {
  InFlightAccess source, target;
  bool moved = false;

  void move();
};

/// The cp.async groups, or the bulk groups, of one thread.
class CopyGroups {
public:
  void add(const Transfer &transfer) { transfers.push_back(transfer); }
  void commit() { groupEnds.push_back(transfers.size()); }

  /// Completes all but the newest `pending` groups.
  void wait(World &world, size_t pending);
  /// The same, but only as far as reading the sources.
  void waitForReads(World &world, size_t pending);
  void drain(World &world);
  bool isReading() const {
    return !transfers.empty() && !transfers.back().moved;
  }

private:
  size_t endOfOlder(size_t pending) const;

  std::vector<Transfer> transfers;
  std::vector<size_t> groupEnds;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_ASYNCCOPIES_H
