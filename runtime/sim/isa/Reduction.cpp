//===- Reduction.cpp - The operators of atom, red, redux and multimem -----===//

#include "sim/isa/Reduction.h"

#include "sim/isa/Decoder.h"
#include "sim/isa/Floats.h"

namespace commfuse::runtime::sim {

Combiner Combiner::take(Decoder &decoder) {
  auto kind = Kind(decoder.takeOne(
      {"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch"}));
  Type type = decoder.takeType();
  decoder.take("noftz");
  decoder.require(type.bytes() > 1 && (!type.isFloat() || kind <= Max));
  return {kind, type};
}

static uint64_t combineFloats(Combiner::Kind kind, Type type, uint64_t old,
                              uint64_t operand) {
  double a = decodeFloat(old, type), b = decodeFloat(operand, type);
  if (kind == Combiner::Add)
    return encodeFloat(a + b, type);
  return encodeFloat(
      kind == Combiner::Min ? minimumOf(a, b) : -minimumOf(-a, -b), type);
}

uint64_t Combiner::operator()(uint64_t old, uint64_t operand) const {
  if (type.isFloat()) {
    uint64_t low = combineFloats(kind, type.element(), old, operand);
    return type.count == 1 ? low
                           : low | combineFloats(kind, type.element(),
                                                 old >> 16, operand >> 16)
                                       << 16;
  }
  uint64_t a = type.extend(old), b = type.extend(operand);
  bool less = type.isSigned() ? int64_t(a) < int64_t(b) : a < b;
  switch (kind) {
  case Add:
    return a + b;
  case Min:
    return less ? a : b;
  case Max:
    return less ? b : a;
  case And:
    return a & b;
  case Or:
    return a | b;
  case Xor:
    return a ^ b;
  case Increment:
    return less ? a + 1 : 0;
  case Decrement:
    return a == 0 || a > b ? b : a - 1;
  case Exchange:
    return b;
  }
  __builtin_unreachable();
}

} // namespace commfuse::runtime::sim
