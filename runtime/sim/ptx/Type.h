//===- Type.h - PTX scalar types and state spaces ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_PTX_TYPE_H
#define COMMFUSE_RUNTIME_SIM_PTX_TYPE_H

#include <cstdint>
#include <optional>
#include <string_view>

namespace commfuse::runtime::sim {

struct Type {
  enum Kind : uint8_t { Bits, Unsigned, Signed, Float, BFloat, Predicate };

  Kind kind = Bits;
  uint8_t bits = 32;
  /// 2 for the packed types, such as f16x2.
  uint8_t count = 1;

  constexpr unsigned bytes() const { return bits * count / 8; }
  constexpr bool isFloat() const { return kind == Float || kind == BFloat; }
  constexpr bool isSigned() const { return kind == Signed; }
  constexpr Type element() const { return {kind, bits}; }
  constexpr Type doubled() const { return {kind, uint8_t(bits * 2)}; }

  constexpr uint64_t truncate(uint64_t raw) const {
    return raw & (~uint64_t{0} >> (64 - bits));
  }

  /// The value in the low bits of `raw`, widened as its sign demands.
  constexpr uint64_t extend(uint64_t raw) const {
    return isSigned() ? int64_t(raw << (64 - bits)) >> (64 - bits)
                      : truncate(raw);
  }

  bool operator==(const Type &) const = default;
};

inline constexpr Type kPred{Type::Predicate, 1}, kU32{Type::Unsigned, 32},
    kS32{Type::Signed, 32}, kU64{Type::Unsigned, 64}, kF16{Type::Float, 16},
    kBF16{Type::BFloat, 16}, kF32{Type::Float, 32}, kF64{Type::Float, 64};

/// `name` has no leading dot.
std::optional<Type> parseType(std::string_view name);

enum class Space { Generic, Register, Global, Shared, Local, Param, Const };

std::optional<Space> parseSpace(std::string_view name);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_PTX_TYPE_H
