//===- TensorMap.h - What a simulated tensor map holds ----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_TENSORMAP_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_TENSORMAP_H

#include <array>
#include <cstdint>

namespace commfuse::runtime::sim {

/// The unit in which TMA and wgmma move and swizzle data.
constexpr unsigned kChunkBytes = 16;

/// Where the chunk meant for a shared address lies, if rows of `span` bytes are
/// swizzled. The pattern follows the address, not the start of the tile. A span
/// of one chunk is no swizzle.
constexpr uint64_t swizzle(uint64_t address, unsigned span) {
  return address ^ (address >> 3 & (span - kChunkBytes));
}

/// The first bytes of a cu::TensorMap. Dimensions go innermost first.
struct TensorMap {
  static constexpr unsigned kMaxRank = 5, kAlignment = 64;
  /// Tells a map from any other bytes.
  static constexpr uint64_t kSignature = 0x70616d'726f736e65;

  uint64_t signature = kSignature;
  uint64_t address = 0;
  std::array<uint64_t, kMaxRank> dims = {}, strides = {};
  std::array<uint16_t, kMaxRank> box = {};
  uint8_t rank = 0, swizzleSpan = kChunkBytes;

  unsigned elementBytes() const { return strides[0]; }
  unsigned rowBytes() const { return box[0] * elementBytes(); }

  uint64_t boxBytes() const {
    uint64_t bytes = elementBytes();
    for (unsigned axis = 0; axis < rank; ++axis)
      bytes *= box[axis];
    return bytes;
  }
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_TENSORMAP_H
