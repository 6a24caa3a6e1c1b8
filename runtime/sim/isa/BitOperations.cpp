//===- BitOperations.cpp - Logic, shifts and bit fields -------------------===//

#include "sim/isa/Decoder.h"

namespace commfuse::runtime::sim {

static uint64_t lowBits(uint64_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1;
}

static uint64_t concatenate(uint64_t high, uint64_t low) {
  return high << 32 | uint32_t(low);
}

template <typename Fn>
static Action decodeLogic(Decoder &decoder) {
  return decoder.computeUniform<2>(Fn(), decoder.takeType());
}

static Action decodeLookup(Decoder &decoder) {
  return decoder.computeUniform<4>(
      [](uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
        uint64_t result = 0;
        for (unsigned row = 0; row < 8; ++row)
          if (table >> row & 1)
            result |=
                (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
        return result;
      },
      decoder.takeType());
}

static Action decodeShiftLeft(Decoder &decoder) {
  return decoder.compute(
      [](uint64_t a, uint32_t count) { return count < 64 ? a << count : 0; },
      decoder.takeType(), kU32);
}

static uint64_t shiftRight(uint64_t raw, uint32_t count, Type type) {
  if (type.isSigned())
    return int64_t(type.extend(raw)) >> std::min(count, 63u);
  return count < 64 ? type.truncate(raw) >> count : 0;
}

static Action decodeShiftRight(Decoder &decoder) {
  Type type = decoder.takeType();
  return decoder.compute(
      [=](uint64_t a, uint32_t count) { return shiftRight(a, count, type); },
      type, kU32);
}

static Action decodeFunnelShift(Decoder &decoder) {
  bool left = decoder.takeOne({"r", "l"});
  bool clamps = decoder.takeOne({"wrap", "clamp"});
  return decoder.computeUniform<3>(
      [=](uint64_t low, uint64_t high, uint32_t count) {
        count = clamps ? std::min(count, 32u) : count % 32;
        return concatenate(high, low) >> (left ? 32 - count : count);
      },
      decoder.takeType());
}

static Action decodeExtract(Decoder &decoder) {
  Type type = decoder.takeType();
  return decoder.compute(
      [=](uint64_t a, uint8_t start, uint8_t length) -> uint64_t {
        if (!length)
          return 0;
        return Type{type.kind, std::min(length, type.bits)}.extend(
            shiftRight(a, start, type));
      },
      type, kU32, kU32);
}

static Action decodeInsert(Decoder &decoder) {
  Type type = decoder.takeType();
  return decoder.compute(
      [](uint64_t field, uint64_t into, uint8_t start, uint8_t length) {
        if (start >= 64)
          return into;
        uint64_t mask = lowBits(length) << start;
        return (into & ~mask) | (field << start & mask);
      },
      type, type, kU32, kU32);
}

static Action decodePermute(Decoder &decoder) {
  return decoder.computeUniform<3>(
      [](uint64_t low, uint64_t high, uint64_t selectors) {
        uint64_t result = 0;
        for (unsigned i = 0; i < 4; ++i, selectors >>= 4) {
          auto byte = int8_t(concatenate(high, low) >> (selectors & 7) * 8);
          result |= uint64_t{uint8_t(selectors & 8 ? byte >> 7 : byte)}
                    << i * 8;
        }
        return result;
      },
      decoder.takeType());
}

/// `Fn` gets the operand widened as its type demands, and the type's width.
template <uint64_t (*Fn)(uint64_t, unsigned)>
static Action decodeUnary(Decoder &decoder) {
  Type type = decoder.takeType();
  return decoder.compute(
      [=](uint64_t a) { return Fn(type.extend(a), type.bits); }, type);
}

static uint64_t invert(uint64_t a, unsigned) { return ~a; }
static uint64_t isZero(uint64_t a, unsigned) { return a == 0; }
static uint64_t countOnes(uint64_t a, unsigned) { return std::popcount(a); }
static uint64_t countLeadingZeros(uint64_t a, unsigned bits) {
  return bits - std::bit_width(a);
}

static uint64_t reverse(uint64_t a, unsigned bits) {
  uint64_t result = 0;
  for (unsigned i = 0; i < bits; ++i)
    result = result << 1 | (a >> i & 1);
  return result;
}

static Action decodeFind(Decoder &decoder) {
  bool asShift = decoder.take("shiftamt");
  Type type = decoder.takeType();
  return decoder.compute(
      [=](uint64_t raw) -> uint64_t {
        uint64_t a = type.extend(raw);
        int width = std::bit_width(type.isSigned() && int64_t(a) < 0 ? ~a : a);
        return width && asShift ? type.bits - width : width - 1;
      },
      type);
}

void addBitOperations(DecodeTable &table) {
  table["and"] = decodeLogic<std::bit_and<>>;
  table["or"] = decodeLogic<std::bit_or<>>;
  table["xor"] = decodeLogic<std::bit_xor<>>;
  table["not"] = decodeUnary<invert>;
  table["cnot"] = decodeUnary<isZero>;
  table["popc"] = decodeUnary<countOnes>;
  table["clz"] = decodeUnary<countLeadingZeros>;
  table["brev"] = decodeUnary<reverse>;
  table["bfind"] = decodeFind;
  table["lop3"] = decodeLookup;
  table["shl"] = decodeShiftLeft;
  table["shr"] = decodeShiftRight;
  table["shf"] = decodeFunnelShift;
  table["bfe"] = decodeExtract;
  table["bfi"] = decodeInsert;
  table["prmt"] = decodePermute;
}

} // namespace commfuse::runtime::sim
