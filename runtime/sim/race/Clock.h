//===- Clock.h - Vector clocks over a hierarchy of agents -------*- C++ -*-===//
//
// A vector with a slot for each GPU thread would be far too long. Instead all
// accesses are stamped from one counter, and a clock is a short list of facts:
// "what this agent did up to this tick happens before me". An agent is a
// stream, a block, a warp or a thread, so one fact records a whole barrier or
// a whole kernel, and replaces the facts about that agent's parts.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_RACE_CLOCK_H
#define COMMFUSE_RUNTIME_SIM_RACE_CLOCK_H

#include "sim/race/HistoryMemory.h"

#include <array>
#include <compare>
#include <cstdint>
#include <memory>
#include <vector>

namespace commfuse::runtime::sim {

using Tick = uint32_t;

/// Ordered so that an agent comes directly before its parts.
class Agent {
public:
  static constexpr unsigned kMaxStreams = 0xffff;
  static constexpr unsigned kMaxBlocks = (1 << 26) - 1;

  Agent() = default;
  static Agent forStream(unsigned index) {
    return Agent().part(index, kStreamShift);
  }
  Agent withBlock(unsigned index) const { return part(index, kBlockShift); }
  Agent withWarp(unsigned index) const { return part(index, kWarpShift); }
  Agent withLane(unsigned index) const { return part(index, 0); }

  // Asynchronous work is no part of its block: barriers do not wait for it.

  /// The copies that complete on the block's mbarrier at this offset.
  Agent withMBarrier(unsigned offset) const {
    return withWarp(kFirstMBarrier + offset / 8);
  }
  /// The wgmma operations of one of the block's warpgroups.
  Agent withTensorCores(unsigned warpgroup) const {
    return withWarp(kFirstAsync + warpgroup);
  }

  Agent stream() const { return prefix(kStreamShift); }
  Agent block() const { return prefix(kBlockShift); }
  Agent warp() const { return prefix(kWarpShift); }

  unsigned blockIndex() const { return (key >> kBlockShift & kMaxBlocks) - 1; }
  unsigned warpIndex() const { return warpField() - 1; }
  bool isStream() const { return *this == stream(); }
  bool isAsync() const { return warpField() > kFirstAsync; }
  bool contains(Agent other) const;

  uint64_t id() const { return key; }
  auto operator<=>(const Agent &) const = default;

private:
  static constexpr unsigned kStreamShift = 48, kBlockShift = 22, kWarpShift = 6;
  static constexpr unsigned kFirstAsync = 0x4000, kFirstMBarrier = 0x8000;

  explicit Agent(uint64_t key) : key(key) {}
  Agent part(uint64_t index, unsigned shift) const {
    return Agent(key | (index + 1) << shift);
  }
  Agent prefix(unsigned shift) const { return Agent(key >> shift << shift); }
  unsigned warpField() const { return key >> kWarpShift & 0xffff; }

  uint64_t key = 0;
};

/// What a fact promises: order alone, or a proxy fence on the way.
enum Guarantee : unsigned {
  Ordered,
  SharedAsyncFenced,
  GlobalAsyncFenced,
  AliasFenced,
  BeforeLaunch,
  GuaranteeCount
};

struct Fact {
  Agent agent;
  std::array<Tick, GuaranteeCount> upTo = {};

  bool operator==(const Fact &) const = default;
};

/// Immutable, and cheap to copy.
class Clock {
public:
  Clock() = default;
  explicit Clock(std::vector<Fact> unsorted);

  bool empty() const { return !facts; }
  bool isSameAs(const Clock &other) const { return facts == other.facts; }

  void join(const Clock &other);
  void add(Agent agent, Tick tick, Guarantee guarantee = Ordered);
  /// Passes all that is known through a proxy fence.
  void fence(Guarantee guarantee);

  /// Only what is known of finished asynchronous work.
  Clock asynchronousPart() const;

  /// Whether what `agent` did at `tick` is known.
  bool covers(Agent agent, Tick tick, Guarantee guarantee = Ordered) const;
  /// The same for any one thread of `warp`.
  bool coversAnyLane(Agent warp, Tick tick, Guarantee guarantee) const;

private:
  void assign(const std::vector<Fact> &sorted);

  using Facts = std::vector<Fact, HistoryAllocator<Fact>>;
  std::shared_ptr<const Facts> facts;
};

class Ticker {
public:
  /// The stamp of an access made now.
  Tick now() const { return current; }
  /// A tick that covers all accesses so far and none to come.
  Tick advance();

private:
  Tick current = 1;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_RACE_CLOCK_H
