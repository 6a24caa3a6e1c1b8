//===- Signals.h - Release and acquire patterns, with scopes ----*- C++ -*-===//
//
// A release and an acquire synchronise if each one's scope holds the other's
// thread. So a release is published once each for its block, its cluster, its
// GPU and the system, as far as its scope reaches, and an acquire collects from
// its own, as far as its scope reaches.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_RACE_SIGNALS_H
#define COMMFUSE_RUNTIME_SIM_RACE_SIGNALS_H

#include "sim/race/Access.h"

#include <map>

namespace commfuse::runtime::sim {

using ClockPerScope = std::array<Clock, kScopeCount>;

/// What one thread knows, and what its fences have left half done.
struct ThreadOrder {
  Clock known;
  /// Seen by relaxed reads; a fence acquires it.
  ClockPerScope observed;
  /// Known at the last fence; a relaxed write releases it.
  ClockPerScope fenced;

  void acquireFence(Scope scope);
  /// `released` is all that precedes the fence.
  void releaseFence(Scope scope, const Clock &released);
};

/// What the current value of each flag in a region carries.
class Signals {
public:
  void observe(uint64_t offset, const Access &read, bool acquires,
               ThreadOrder &order) const;
  void publish(uint64_t offset, const Access &write,
               const ClockPerScope &released);
  /// A weak write carries nothing.
  void clear(uint64_t offset, uint64_t bytes);

private:
  template <typename T>
  using Map = std::map<uint64_t, T, std::less<uint64_t>,
                       HistoryAllocator<std::pair<const uint64_t, T>>>;

  struct Flag {
    /// By the block, cluster, GPU or system that may acquire it.
    Map<Clock> released;
    Access writer = {};
  };

  Map<Flag> flags;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_RACE_SIGNALS_H
