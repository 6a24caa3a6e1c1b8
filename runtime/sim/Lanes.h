//===- Lanes.h - The 32 threads of a warp -----------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_LANES_H
#define COMMFUSE_RUNTIME_SIM_LANES_H

#include <array>
#include <bit>
#include <cstdint>

namespace commfuse::runtime::sim {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kWarpsPerGroup = 4;

using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

/// One register of each lane. Bits above the register's width mean nothing.
using Lanes = std::array<uint64_t, kWarpSize>;

constexpr LaneMask maskOf(unsigned lane) { return LaneMask{1} << lane; }
constexpr unsigned firstLane(LaneMask lanes) { return std::countr_zero(lanes); }

template <typename Fn>
void forEachLane(LaneMask lanes, Fn &&fn) {
  for (; lanes; lanes &= lanes - 1)
    fn(firstLane(lanes));
}

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_LANES_H
