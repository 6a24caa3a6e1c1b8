//===- TensorMapEntries.cpp - Encodes tensor maps -------------------------===//
//
// Enforces the limits that cuda.h states for cuTensorMapEncodeTiled.
//
//===----------------------------------------------------------------------===//

#include "sim/driver/Entries.h"
#include "sim/driver/Session.h"
#include "sim/machine/TensorMap.h"

#include <cstring>

namespace commfuse::runtime::sim {

static_assert(sizeof(TensorMap) <= sizeof(cu::TensorMap));

template <typename... Parts>
static void requireOfMap(bool condition, const Parts &...parts) {
  if (!condition)
    refuse(cu::Result::InvalidValue, "cannot encode a tensor map: ", parts...);
}

static unsigned elementBytesOf(cu::TensorMapType type) {
  static constexpr unsigned sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  requireOfMap(unsigned(type) < std::size(sizes), "data type ", int(type),
               " is not simulated");
  return sizes[unsigned(type)];
}

static void setAxis(TensorMap &map, unsigned axis, uint64_t size,
                    uint64_t stride, uint32_t box) {
  requireOfMap(size >= 1 && size <= uint64_t{1} << 32, "dimension ", axis,
               " must have 1 to 2^32 elements, not ", size);
  requireOfMap(!axis || (stride % kChunkBytes == 0 && stride >> 40 == 0),
               "the stride of dimension ", axis,
               " must be a multiple of 16 below 2^40, not ", stride);
  requireOfMap(box >= 1 && box <= 256, "dimension ", axis,
               " of the box must have 1 to 256 elements, not ", box);
  map.dims[axis] = size;
  map.strides[axis] = stride;
  map.box[axis] = box;
}

static void setSwizzle(TensorMap &map, cu::TensorMapSwizzle mode) {
  requireOfMap(unsigned(mode) <= unsigned(cu::TensorMapSwizzle::Bytes128),
               "swizzle mode ", int(mode), " is not simulated");
  unsigned span = kChunkBytes << unsigned(mode), row = map.rowBytes();
  requireOfMap(row % kChunkBytes == 0,
               "a row of the box must be a multiple of 16 bytes, not ", row);
  if (mode != cu::TensorMapSwizzle::None) {
    requireOfMap(row <= span, "a row of ", row, " bytes exceeds the ", span,
                 "-byte swizzle");
    // The driver allows it, but the manual does not give the layout.
    requireOfMap(row == span, "a row of ", row, " bytes in the ", span,
                 "-byte swizzle is not simulated");
  }
  map.swizzleSpan = span;
}

static cu::Result
encodeTiled(cu::TensorMap *encoded, cu::TensorMapType type, uint32_t rank,
            void *address, const uint64_t *dims, const uint64_t *strides,
            const uint32_t *box, const uint32_t *elementStrides,
            cu::TensorMapInterleave interleave, cu::TensorMapSwizzle mode,
            cu::TensorMapPromotion, cu::TensorMapFill fill) {
  return callSession([&](Session &) {
    TensorMap map{.address = reinterpret_cast<uintptr_t>(address)};
    requireOfMap(reinterpret_cast<uintptr_t>(encoded) % TensorMap::kAlignment ==
                     0,
                 "the map is not aligned to 64 bytes");
    requireOfMap(rank >= 1 && rank <= TensorMap::kMaxRank,
                 "the rank must be 1 to 5, not ", rank);
    requireOfMap(map.address % kChunkBytes == 0, "the address ",
                 hex(map.address), " is not a multiple of 16");
    requireOfMap(interleave == cu::TensorMapInterleave::None &&
                     fill == cu::TensorMapFill::Zero,
                 "interleaving and NaN fill are not simulated");
    map.rank = rank;
    for (unsigned axis = 0; axis < rank; ++axis) {
      requireOfMap(elementStrides[axis] == 1,
                   "element strides other than 1 are not simulated");
      setAxis(map, axis, dims[axis],
              axis ? strides[axis - 1] : elementBytesOf(type), box[axis]);
    }
    setSwizzle(map, mode);
    *encoded = {};
    std::memcpy(encoded->opaque, &map, sizeof(map));
  });
}

void addTensorMapEntries(cu::Driver &driver) {
  driver.tensorMapEncodeTiled = encodeTiled;
}

} // namespace commfuse::runtime::sim
