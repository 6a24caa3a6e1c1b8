//===- Type.cpp - PTX scalar types and state spaces -----------------------===//

#include "sim/ptx/Type.h"

#include <map>

namespace commfuse::runtime::sim {

std::optional<Type> parseType(std::string_view name) {
  static const std::map<std::string_view, Type> types = {
      {"b8", {Type::Bits, 8}},
      {"b16", {Type::Bits, 16}},
      {"b32", {Type::Bits, 32}},
      {"b64", {Type::Bits, 64}},
      {"u8", {Type::Unsigned, 8}},
      {"u16", {Type::Unsigned, 16}},
      {"u32", kU32},
      {"u64", kU64},
      {"s8", {Type::Signed, 8}},
      {"s16", {Type::Signed, 16}},
      {"s32", kS32},
      {"s64", {Type::Signed, 64}},
      {"f16", kF16},
      {"f16x2", {Type::Float, 16, 2}},
      {"bf16", kBF16},
      {"bf16x2", {Type::BFloat, 16, 2}},
      {"f32", kF32},
      {"f64", kF64},
      {"pred", kPred}};
  auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Space> parseSpace(std::string_view name) {
  // A block's shared window is part of its cluster's.
  static const std::map<std::string_view, Space> spaces = {
      {"reg", Space::Register},
      {"global", Space::Global},
      {"shared", Space::Shared},
      {"shared::cta", Space::Shared},
      {"shared::cluster", Space::Shared},
      {"local", Space::Local},
      {"param", Space::Param},
      {"param::entry", Space::Param},
      {"param::func", Space::Param},
      {"const", Space::Const}};
  if (auto found = spaces.find(name); found != spaces.end())
    return found->second;
  return std::nullopt;
}

} // namespace commfuse::runtime::sim
