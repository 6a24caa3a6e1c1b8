//===- IntegerArithmetic.cpp - Arithmetic on integers ---------------------===//

#include "sim/isa/Decoder.h"

namespace commfuse::runtime::sim {

__extension__ using Wide = __int128;

static Wide widen(uint64_t raw, Type type) {
  return type.isSigned() ? Wide{int64_t(type.extend(raw))}
                         : Wide{type.extend(raw)};
}

static uint64_t highProduct(uint64_t a, uint64_t b, Type type) {
  __extension__ using Unsigned = unsigned __int128;
  return Unsigned(widen(a, type)) * Unsigned(widen(b, type)) >> type.bits;
}

static Action decodeProduct(Decoder &decoder, Type type) {
  auto finish = [&](auto product, Type sum) {
    if (decoder.base() == "mul")
      return decoder.compute(product, type, type);
    return decoder.compute(
        [=](uint64_t a, uint64_t b, uint64_t c) { return product(a, b) + c; },
        type, type, sum);
  };
  if (decoder.take("lo"))
    return finish(std::multiplies(), type);
  if (decoder.take("hi"))
    return finish(
        [=](uint64_t a, uint64_t b) { return highProduct(a, b, type); }, type);
  decoder.require(decoder.take("wide") && type.bits < 64);
  return finish(
      [=](uint64_t a, uint64_t b) { return type.extend(a) * type.extend(b); },
      type.doubled());
}

/// add, sub or mad, where it reads or sets the carry. For sub that is a borrow.
static Action decodeCarrying(Decoder &decoder, Type type, bool setsCarry) {
  std::string_view base = decoder.base();
  bool subtracts = base.starts_with("sub"),
       multiplies = base.starts_with("mad");
  decoder.require((subtracts || multiplies || base.starts_with("add")) &&
                  type.bits >= 32);
  bool high = multiplies && decoder.takeOne({"lo", "hi"});
  Reg target = decoder.result(), a = decoder.source(type);
  Reg factor = multiplies ? decoder.source(type) : decoder.symbols.constant(1);
  Reg b = decoder.source(type), carry = decoder.symbols.carry();
  Reg carryIn = base.ends_with('c') ? carry : decoder.symbols.constant(0);
  if (setsCarry)
    decoder.instruction.defs.push_back(carry);
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      Wide left = type.truncate(
          high ? highProduct(warp[a][lane], warp[factor][lane], type)
               : warp[a][lane] * warp[factor][lane]);
      Wide right =
          Wide{type.truncate(warp[b][lane])} + (warp[carryIn][lane] & 1);
      Wide total = subtracts ? left - right : left + right;
      warp[target][lane] = total;
      if (setsCarry)
        warp[carry][lane] = total >> type.bits & 1;
    });
  };
}

static Action decodeIntegerArithmetic(Decoder &decoder, Type type) {
  std::string_view base = decoder.base();
  if (bool setsCarry = decoder.take("cc"); setsCarry || base.ends_with('c'))
    return decodeCarrying(decoder, type, setsCarry);
  auto binary = [&](auto fn) {
    return decoder.compute(
        [=](uint64_t a, uint64_t b) {
          return uint64_t(fn(widen(a, type), widen(b, type)));
        },
        type, type);
  };
  if (base == "add")
    return decoder.compute(std::plus(), type, type);
  if (base == "sub")
    return decoder.compute(std::minus(), type, type);
  if (base == "mul" || base == "mad")
    return decodeProduct(decoder, type);
  // Division by zero does not trap; its result is unspecified.
  if (base == "div")
    return binary([](Wide a, Wide b) { return b ? a / b : -1; });
  if (base == "rem")
    return binary([](Wide a, Wide b) { return b ? a % b : -1; });
  if (base == "min")
    return binary([](Wide a, Wide b) { return a < b ? a : b; });
  if (base == "max")
    return binary([](Wide a, Wide b) { return a < b ? b : a; });
  if (base == "neg")
    return decoder.compute(std::negate(), type);
  decoder.require(base == "abs");
  return decoder.compute(
      [=](uint64_t a) { return widen(a, type) < 0 ? -a : a; }, type);
}

void addArithmetic(DecodeTable &table) {
  for (const char *base :
       {"add", "sub", "mul", "mad",      "fma",  "div",  "rem",   "min",
        "max", "neg", "abs", "copysign", "rcp",  "sqrt", "rsqrt", "ex2",
        "lg2", "sin", "cos", "tanh",     "addc", "subc", "madc"})
    table[base] = [](Decoder &decoder) {
      Type type = decoder.takeType();
      return type.isFloat() ? decodeFloatArithmetic(decoder, type)
                            : decodeIntegerArithmetic(decoder, type);
    };
}

} // namespace commfuse::runtime::sim
