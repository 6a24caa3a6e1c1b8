//===- SpinDetector.h - Proves that a warp is spinning ----------*- C++ -*-===//
//
// From a warp's first poll on, a hash follows its registers. If they and the
// position in the code come round again, with nothing written in between, then
// the warp will go round for ever unless something that it polled changes.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_SPINDETECTOR_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_SPINDETECTOR_H

#include "sim/machine/Memory.h"

namespace commfuse::runtime::sim {

/// A polled location, and the value that was read there.
struct Poll {
  /// With no region for the timer.
  Place place;
  unsigned bytes = 0;
  std::array<std::byte, 16> seen = {};

  bool hasChanged() const;
  /// Whether something outside the cluster could change it.
  bool isExternal() const { return !place.region || !place.region->isShared(); }
};

class SpinDetector {
public:
  bool isWatching() const { return patience > 0; }

  void notePoll(const Place &place, unsigned bytes);
  void noteEffect() { patience = 0; }
  void noteInstruction() { patience -= patience > 0; }

  /// Call before and after each write to a register.
  void toggle(uint32_t reg, const Lanes &values, LaneMask lanes);

  /// Call at each backward branch.
  bool hasComeRound(uint64_t position);
  std::vector<Poll> takePolls();

private:
  std::vector<Poll> polls;
  uint64_t registers = 0;
  std::optional<uint64_t> landmark;
  unsigned laps = 0, lapsPerLandmark = 1;
  unsigned patience = 0;
};

uint64_t mixBits(uint64_t value);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_SPINDETECTOR_H
