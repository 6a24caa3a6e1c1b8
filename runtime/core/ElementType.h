//===- ElementType.h - Tensor element types and reductions ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_ELEMENTTYPE_H
#define COMMFUSE_RUNTIME_CORE_ELEMENTTYPE_H

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace commfuse::runtime {

/// The values are those of CommfuseType in the C ABI.
enum class ElementType { F32, BF16, F16, I32, I64, F64, I16, I8 };

enum class Reduction { Sum, Avg, Min, Max };

struct ElementTypeInfo {
  std::string_view name;
  size_t bytes;
};

inline constexpr ElementTypeInfo kElementTypes[] = {
    {"f32", 4}, {"bf16", 2}, {"f16", 2}, {"i32", 4},
    {"i64", 8}, {"f64", 8},  {"i16", 2}, {"i8", 1}};

constexpr size_t sizeOf(ElementType type) {
  return kElementTypes[static_cast<int>(type)].bytes;
}

constexpr std::string_view nameOf(ElementType type) {
  return kElementTypes[static_cast<int>(type)].name;
}

constexpr bool isFloat(ElementType type) { return nameOf(type)[0] != 'i'; }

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

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_ELEMENTTYPE_H
