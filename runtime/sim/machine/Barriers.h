//===- Barriers.h - The numbered barriers of a block ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_BARRIERS_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_BARRIERS_H

#include "sim/machine/Warp.h"

namespace commfuse::runtime::sim {

class Barriers {
public:
  static constexpr unsigned kCount = 16;

  /// What bar.red gathers.
  struct Tally {
    unsigned threads = 0, votes = 0;
  };

  struct Arrival {
    unsigned id = 0;
    /// Absent: every thread of the block that has not exited.
    std::optional<unsigned> threads;
    bool waits = true;
    LaneMask votes = 0;
    std::function<void(Warp &, Tally)> onRelease;
  };

  explicit Barriers(unsigned warps) : warps(warps), liveWarps(warps) {}

  void arrive(Warp &warp, Arrival arrival);
  void noteWarpExit();

  /// Empty unless `warp` waits at one of these.
  std::string describeWait(const Warp &warp) const;

private:
  struct Barrier {
    std::optional<unsigned> threads;
    unsigned arrivedWarps = 0;
    Tally tally;
    Clock known;
    std::vector<Fact> facts;
    std::vector<std::pair<Warp *, Arrival>> waiters;
  };

  unsigned warpsNeededBy(const Barrier &barrier) const;
  void releaseIfComplete(Barrier &barrier);

  std::array<Barrier, kCount> barriers;
  unsigned warps, liveWarps;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_BARRIERS_H
