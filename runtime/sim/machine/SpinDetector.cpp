//===- SpinDetector.cpp - Proves that a warp is spinning ------------------===//

#include "sim/machine/SpinDetector.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace commfuse::runtime::sim {

/// A warp that runs this many instructions without a poll is at work.
constexpr unsigned kPatience = 200;
constexpr unsigned kLongestCycle = 64;

uint64_t mixBits(uint64_t value) {
  value = (value ^ value >> 31) * 0x9e3779b97f4a7c15;
  return (value ^ value >> 29) * 0xd6e8feb86659fd93;
}

bool Poll::hasChanged() const {
  return std::memcmp(place.data, seen.data(), bytes) != 0;
}

void SpinDetector::notePoll(const Place &place, unsigned bytes) {
  if (!isWatching())
    *this = {};
  patience = kPatience;
  if (!landmark || std::ranges::any_of(polls, [&](const Poll &poll) {
        return poll.place.data == place.data;
      }))
    return;
  Poll &poll = polls.emplace_back(
      Poll{place, std::min<unsigned>(bytes, sizeof(Poll::seen))});
  std::memcpy(poll.seen.data(), place.data, poll.bytes);
}

void SpinDetector::toggle(uint32_t reg, const Lanes &values, LaneMask lanes) {
  forEachLane(lanes, [&](unsigned lane) {
    registers ^= mixBits(values[lane] + mixBits(reg * kWarpSize + lane + 1));
  });
}

/// Brent's method: the landmark moves up at doubling intervals.
bool SpinDetector::hasComeRound(uint64_t position) {
  uint64_t state = registers ^ position;
  if (landmark == state)
    return true;
  if (++laps >= lapsPerLandmark) {
    landmark = state;
    laps = 0;
    lapsPerLandmark = std::min(lapsPerLandmark * 2, kLongestCycle);
    polls.clear();
  }
  return false;
}

std::vector<Poll> SpinDetector::takePolls() {
  patience = 0;
  return std::exchange(polls, {});
}

} // namespace commfuse::runtime::sim
