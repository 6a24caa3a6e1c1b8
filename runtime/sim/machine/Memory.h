//===- Memory.h - The address space that all GPUs share ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_MEMORY_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_MEMORY_H

#include "sim/ptx/Type.h"
#include "sim/race/Shadow.h"
#include "sim/race/Signals.h"

#include <string>

namespace commfuse::runtime::sim {

/// Generic addresses of a block's, a thread's and a launch's own memory.
constexpr uint64_t kWindowBytes = uint64_t{1} << 32;
constexpr uint64_t kSharedWindow = 0x5000'0000'0000;
constexpr uint64_t kLocalWindow = kSharedWindow + kWindowBytes;
constexpr uint64_t kParamWindow = kLocalWindow + kWindowBytes;

constexpr Space spaceOf(uint64_t generic) {
  switch (generic - generic % kWindowBytes) {
  case kSharedWindow:
    return Space::Shared;
  case kLocalWindow:
    return Space::Local;
  case kParamWindow:
    return Space::Param;
  default:
    return Space::Global;
  }
}

/// Shared addresses below this are a block's own. Those of each block of its
/// cluster follow, as far apart.
constexpr uint64_t kClusterSlotBytes = 1 << 24;

/// `address`, shared or generic, in the block of the cluster with that rank.
constexpr uint64_t mapToRank(uint64_t address, unsigned rank) {
  return address - address % kWindowBytes + (rank + 1) * kClusterSlotBytes +
         address % kClusterSlotBytes;
}

/// The driver keeps the first kilobyte of each block's shared memory.
constexpr uint64_t kReservedSharedBytes = 1024;

/// Fresh memory is a NaN in every float type.
constexpr std::byte kPoison{0xff};

/// An allocation, or the shared memory of a block.
struct Region {
  Region(uint64_t base, uint64_t size, int gpu);

  bool isShared() const { return base < kLocalWindow; }
  bool holds(uint64_t address, uint64_t size) const {
    return address - base <= bytes.size() &&
           size <= bytes.size() - (address - base);
  }

  uint64_t base;
  int gpu;
  std::vector<std::byte> bytes;
  Shadow shadow;
  Signals signals;
};

/// A valid address.
struct Place {
  /// Null for memory that no other thread can write.
  Region *region = nullptr;
  std::byte *data = nullptr;

  static Place in(Region &region, uint64_t address) {
    return {&region, region.bytes.data() + (address - region.base)};
  }

  uint64_t offset() const { return data - region->bytes.data(); }
  uint64_t address() const { return region->base + offset(); }
  Place operator+(uint64_t bytes) const { return {region, data + bytes}; }
};

using Places = std::array<Place, kWarpSize>;

std::string hex(uint64_t value);
std::string describe(const Region &region, uint64_t offset);

/// Addresses that stand for the same bytes of several allocations.
struct Multicast {
  std::vector<uint64_t> members;
  uint64_t bytes = 0;
};

class GlobalMemory {
public:
  /// Null if the GPU is full.
  Region *allocate(int gpu, uint64_t bytes);
  /// Gives the allocation at `base` a second address. It lives until both are
  /// freed. False if there is none, or the address is taken.
  bool mapAgain(uint64_t address, uint64_t base);
  /// Returns its address.
  uint64_t addMulticast(Multicast multicast);
  bool free(uint64_t base);
  /// Running kernels may point into freed memory, so it is dropped only here.
  void reclaim() { freed.clear(); }
  void forgetAccesses() {
    for (auto &[base, region] : regions)
      region->shadow.forget();
  }

  /// Has no region unless the range lies within one allocation.
  Place find(uint64_t address, uint64_t bytes);
  /// What the range stands for. Empty unless it lies in one multicast range.
  std::vector<uint64_t> expandMulticast(uint64_t address, uint64_t bytes) const;
  /// Where a bad address lies.
  std::string explain(uint64_t address) const;

private:
  uint64_t reserve(uint64_t bytes);

  std::map<uint64_t, std::shared_ptr<Region>> regions;
  std::map<uint64_t, Multicast> multicasts;
  std::vector<std::shared_ptr<Region>> freed;
  std::map<int, uint64_t> usedBytes;
  std::pair<uint64_t, Region *> lastFound;
  uint64_t nextBase = 0x7000'0000'0000;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_MEMORY_H
