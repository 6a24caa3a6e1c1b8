//===- Moves.cpp - Moves between registers and address spaces -------------===//

#include "sim/isa/Decoder.h"

namespace commfuse::runtime::sim {

static bool isVector(const Operand &operand) {
  return operand.kind == Operand::List && operand.elements.size() > 1;
}

static Type partOf(Decoder &decoder, Type whole, size_t parts) {
  decoder.require((parts == 2 || parts == 4) && whole.bits >= 8 * parts);
  return {Type::Bits, uint8_t(whole.bits / parts)};
}

static Action decodeUnpack(Decoder &decoder, Type type) {
  Type part = partOf(decoder, type, decoder.peek().elements.size());
  std::vector<Reg> parts = decoder.results(type.bits / part.bits);
  Reg whole = decoder.source(type);
  return [=](Warp &warp, LaneMask lanes) {
    for (size_t i = 0; i < parts.size(); ++i)
      forEachLane(lanes, [&](unsigned lane) {
        warp[parts[i]][lane] = warp[whole][lane] >> i * part.bits;
      });
  };
}

static Action decodePack(Decoder &decoder, Type type) {
  Reg whole = decoder.result();
  Type part = partOf(decoder, type, decoder.peek().elements.size());
  std::vector<Reg> parts =
      decoder.sources(part.bits == 32 ? kF32 : part, type.bits / part.bits);
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t packed = 0;
      for (size_t i = 0; i < parts.size(); ++i)
        packed |= part.truncate(warp[parts[i]][lane]) << i * part.bits;
      warp[whole][lane] = packed;
    });
  };
}

static Action decodeTimer(Decoder &decoder) {
  Reg target = decoder.result();
  unsigned shift = decoder.next().name.ends_with("_hi") ? 32 : 0;
  return [=](Warp &warp, LaneMask lanes) {
    uint64_t &timer = warp.world.nanoseconds;
    forEachLane(lanes,
                [&](unsigned lane) { warp[target][lane] = timer >> shift; });
    warp.notePoll({nullptr, reinterpret_cast<std::byte *>(&timer)},
                  sizeof(timer));
  };
}

static Action decodeMove(Decoder &decoder) {
  Type type = decoder.takeType();
  decoder.instruction.role = Instruction::Copies;
  if (isVector(decoder.peek()))
    return decodeUnpack(decoder, type);
  const Operand &source = decoder.peek(1);
  if (isVector(source))
    return decodePack(decoder, type);
  if (source.name == "%globaltimer" || source.name == "%globaltimer_lo" ||
      source.name == "%globaltimer_hi")
    return decodeTimer(decoder);
  return decoder.compute([](uint64_t a) { return a; }, type);
}

static Action decodeConvertAddress(Decoder &decoder) {
  bool fromGeneric = decoder.take("to");
  Space space = decoder.takeSpace();
  Type type = decoder.takeType();
  return decoder.compute(
      [=](uint64_t a) {
        return fromGeneric ? a - Address::toGeneric(0, space)
                           : Address::toGeneric(a, space);
      },
      type);
}

static Action decodeIsSpace(Decoder &decoder) {
  Space space = decoder.takeSpace();
  decoder.require(space == Space::Global || space == Space::Shared ||
                  space == Space::Local);
  return decoder.compute([=](uint64_t a) { return spaceOf(a) == space; }, kU64);
}

void addMoves(DecodeTable &table) {
  table["mov"] = decodeMove;
  table["cvta"] = decodeConvertAddress;
  table["isspacep"] = decodeIsSpace;
}

} // namespace commfuse::runtime::sim
