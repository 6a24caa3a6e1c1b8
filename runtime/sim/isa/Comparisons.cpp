//===- Comparisons.cpp - Comparison and selection -------------------------===//

#include "sim/isa/Decoder.h"
#include "sim/isa/Floats.h"

#include <cmath>

namespace commfuse::runtime::sim {
namespace {

/// A comparison is the set of outcomes for which it holds.
enum Outcome : unsigned { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

template <typename Number>
unsigned outcomeOf(Number a, Number b) {
  return a < b ? Less : a > b ? Greater : a == b ? Equal : Unordered;
}

struct Comparison {
  Type type;
  unsigned accepted = 0;
  bool flush = false;

  static Comparison take(Decoder &decoder, Type type) {
    static const std::map<std::string_view, unsigned> relations = {
        {"eq", Equal},
        {"ne", Less | Greater},
        {"lt", Less},
        {"le", Less | Equal},
        {"gt", Greater},
        {"ge", Greater | Equal},
        {"lo", Less},
        {"ls", Less | Equal},
        {"hi", Greater},
        {"hs", Greater | Equal},
        {"num", Less | Equal | Greater},
        {"nan", Unordered}};
    bool flush = decoder.take("ftz");
    for (auto [name, outcomes] : relations) {
      if (decoder.take(name))
        return {type.element(), outcomes, flush};
      if (type.isFloat() && decoder.take(concat(name, "u")))
        return {type.element(), outcomes | Unordered, flush};
    }
    decoder.unsupported();
  }

  bool operator()(uint64_t a, uint64_t b) const {
    if (type.isFloat())
      return accepted & outcomeOf(asNumber(a), asNumber(b));
    uint64_t bias = uint64_t{type.isSigned()} << 63;
    return accepted & outcomeOf(type.extend(a) ^ bias, type.extend(b) ^ bias);
  }

  double asNumber(uint64_t raw) const {
    return Clamps{flush}.apply(decodeFloat(raw, type), type);
  }
};

} // namespace

static Action decodeSetPredicate(Decoder &decoder) {
  Type type = decoder.takeType();
  Comparison holds = Comparison::take(decoder, type);
  std::optional<unsigned> logic = decoder.takeAny({"and", "or", "xor"});
  if (!logic && decoder.peek().kind != Operand::Pair)
    return decoder.compute(holds, type, type);

  std::pair<Reg, Reg> targets = decoder.resultPair();
  Reg left = decoder.source(type), right = decoder.source(type);
  Predicate other = logic ? decoder.predicate(decoder.next())
                          : Predicate{decoder.symbols.constant(1)};
  return [=, logic = logic.value_or(0)](Warp &warp, LaneMask lanes) {
    LaneMask others = warp.evaluate(other);
    forEachLane(lanes, [&](unsigned lane) {
      bool c = others >> lane & 1;
      auto combine = [&](bool t) {
        return logic == 0 ? t && c : logic == 1 ? t || c : t != c;
      };
      uint64_t a = warp[left][lane], b = warp[right][lane];
      warp[targets.first][lane] = combine(holds(a, b));
      warp[targets.second][lane] =
          combine(type.count == 2 ? holds(a >> 16, b >> 16) : !holds(a, b));
    });
  };
}

static Action decodeSet(Decoder &decoder) {
  Type result = decoder.takeType(), type = decoder.takeType();
  Comparison holds = Comparison::take(decoder, type);
  uint64_t truth =
      result.isFloat() ? encodeFloat(1, result.element()) : ~uint64_t{0};
  return decoder.compute(
      [=](uint64_t a, uint64_t b) {
        uint64_t low = holds(a, b) * truth;
        return type.count == 1
                   ? low
                   : uint16_t(low) | holds(a >> 16, b >> 16) * truth << 16;
      },
      type, type);
}

static Action decodeSelect(Decoder &decoder) {
  Type type = decoder.takeType();
  return decoder.compute(
      [](uint64_t a, uint64_t b, uint64_t c) { return c & 1 ? a : b; }, type,
      type, kPred);
}

static Action decodeTest(Decoder &decoder) {
  unsigned test =
      decoder.takeOne({"finite", "infinite", "number", "notanumber"});
  Type type = decoder.takeType();
  return decoder.compute(
      [=](uint64_t raw) {
        double a = decodeFloat(raw, type);
        return std::array{std::isfinite(a), std::isinf(a), !std::isnan(a),
                          std::isnan(a)}[test];
      },
      type);
}

void addComparisons(DecodeTable &table) {
  table["setp"] = decodeSetPredicate;
  table["set"] = decodeSet;
  table["selp"] = decodeSelect;
  table["testp"] = decodeTest;
}

} // namespace commfuse::runtime::sim
