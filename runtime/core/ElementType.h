//===- ElementType.h - Tensor element types and reductions ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_ELEMENTTYPE_H
#define COMMFUSE_RUNTIME_CORE_ELEMENTTYPE_H

#include "commfuse-rt/Schema.h"

#include <bit>
#include <cstddef>
#include <cstdint>

namespace commfuse::runtime {

using abi::ElementType;
using abi::kElementTypes;
using schema::Reduction;

using Float16 = _Float16;

struct BFloat16 {
  BFloat16() = default;

  /// Rounds to nearest even; a NaN stays a NaN.
  explicit BFloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    uint32_t rounded = wide + 0x7fff + ((wide >> 16) & 1);
    bool isNan = (wide & 0x7fffffff) > 0x7f800000;
    bits = (isNan ? wide | 0x400000 : rounded) >> 16;
  }

  explicit operator float() const {
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }

  uint16_t bits;
};

/// Calls `fn` with a value of the C++ type that holds `type`.
template <typename Fn>
decltype(auto) withElementType(ElementType type, Fn &&fn) {
  switch (type) {
  case ElementType::F32:
    return fn(float{});
  case ElementType::BF16:
    return fn(BFloat16{});
  case ElementType::F16:
    return fn(Float16{});
  case ElementType::I32:
    return fn(int32_t{});
  case ElementType::I64:
    return fn(int64_t{});
  case ElementType::F64:
    return fn(double{});
  case ElementType::I16:
    return fn(int16_t{});
  case ElementType::I8:
    return fn(int8_t{});
  }
  __builtin_unreachable();
}

/// By what share of their size two right results may differ. The 16-bit types
/// get four units in the last place: a different order of summation can flip
/// each rounding on the way. The wide types' error comes from the sums
/// themselves, and grows with their length.
inline double getTolerance(ElementType type) {
  switch (type) {
  case ElementType::BF16:
    return 0x1p-5;
  case ElementType::F16:
    return 0x1p-8;
  case ElementType::F32:
    return 1e-4;
  case ElementType::F64:
    return 1e-12;
  default:
    return 0;
  }
}

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_ELEMENTTYPE_H
