//===- Multimem.cpp - Accesses to all members of a multicast range --------===//

#include "sim/isa/Floats.h"
#include "sim/isa/Reduction.h"
#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Launch.h"

#include <algorithm>
#include <numeric>

namespace commfuse::runtime::sim {
namespace {

struct MultimemForm {
  MultimemForm(Decoder &decoder, Effect effect)
      : effect(effect),
        semantics(Semantics::take(
            decoder, {effect == Effect::Update ? Scope::System : Scope::Weak})),
        space(decoder.takeSpace()), length(takeVectorLength(decoder)),
        combine(effect == Effect::Write
                    ? Combiner{Combiner::Exchange, decoder.takeType()}
                    : Combiner::take(decoder)),
        size(combine.type.bytes()), bytes(length * size) {
    semantics.observes = effect == Effect::Read;
    decoder.require(
        (space == Space::Global || space == Space::Generic) && bytes >= 4 &&
        bytes <= 16 && (length == 1 || combine.type.isFloat()) &&
        !(effect == Effect::Read ? semantics.releases : semantics.acquires));
  }

  /// Checks the access on each member. Returns each member's places.
  std::vector<Places> access(Warp &warp, LaneMask lanes,
                             const Address &address) const {
    std::vector<Places> members;
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t multicast = address.in(warp, lane);
      auto targets = warp.world.memory.expandMulticast(multicast, bytes);
      if (targets.empty())
        warp.fault(lane, "out-of-bounds access of ", bytes,
                   " bytes: ", hex(multicast),
                   " is not within a multicast range");
      members.resize(std::max(members.size(), targets.size()));
      for (size_t i = 0; i < targets.size(); ++i) {
        Place place =
            locate(warp, lane, targets[i], {bytes}, Space::Global, effect);
        Access one = warp.accessBy(maskOf(lane), effect);
        one.proxy = Proxy::Multicast;
        synchronize(warp, place, bytes, one, semantics);
        members[i][lane] = place;
      }
    });
    if (!isPoll())
      for (const Places &places : members)
        warp.countRequest(places, lanes, bytes, effect);
    return members;
  }

  bool isPoll() const { return effect == Effect::Read && semantics.isStrong(); }

  Effect effect;
  Semantics semantics;
  Space space;
  unsigned length;
  Combiner combine;
  unsigned size, bytes;
};

} // namespace

/// Adds halves, or pairs of them, as f32 and rounds once.
static uint64_t addInSingle(std::span<const uint64_t> values, Type type) {
  uint64_t packed = 0;
  for (unsigned shift = 0; shift < type.bytes() * 8; shift += 16) {
    float sum = decodeHalf(values[0] >> shift, type);
    for (uint64_t value : values.subspan(1))
      sum += decodeHalf(value >> shift, type);
    packed |= encodeFloat(sum, type.element()) << shift;
  }
  return packed;
}

static Action decodeLoadReduce(Decoder &decoder) {
  MultimemForm form(decoder, Effect::Read);
  Type type = form.combine.type;
  bool inSingle = decoder.take("acc::f32");
  decoder.require(!inSingle || (type.isFloat() && type.bits == 16 &&
                                form.combine.kind == Combiner::Add));
  std::vector<Reg> targets = decoder.results(form.length);
  Address address = decoder.address(form.space);
  return [=](Warp &warp, LaneMask lanes) {
    std::vector<Places> members = form.access(warp, lanes, address);
    // The manual names no order of summation.
    std::ranges::rotate(members, members.begin() +
                                     warp.world.options.seed % members.size());
    std::vector<uint64_t> values;
    forEachLane(lanes, [&](unsigned lane) {
      for (unsigned i = 0; i < form.length; ++i) {
        values.clear();
        for (const Places &places : members)
          if (places[lane].data)
            values.push_back(
                readBits(places[lane].data + i * form.size, form.size));
        warp[targets[i]][lane] =
            inSingle ? addInSingle(values, type)
                     : std::accumulate(values.begin() + 1, values.end(),
                                       values[0], form.combine);
      }
      for (const Places &places : members)
        if (form.isPoll() && places[lane].data)
          warp.notePoll(places[lane], form.bytes);
    });
  };
}

/// multimem.st or multimem.red.
static Action decodeBroadcast(Decoder &decoder, Effect effect) {
  MultimemForm form(decoder, effect);
  Address address = decoder.address(form.space);
  std::vector<Reg> operands = decoder.sources(form.combine.type, form.length);
  return [=](Warp &warp, LaneMask lanes) {
    for (const Places &places : form.access(warp, lanes, address))
      forEachLane(lanes, [&](unsigned lane) {
        for (unsigned i = 0; i < form.length && places[lane].data; ++i) {
          Place place = places[lane] + i * form.size;
          uint64_t value = warp[operands[i]][lane];
          if (effect == Effect::Update)
            value = form.combine(readBits(place.data, form.size), value);
          overwrite(warp, place, &value, form.size);
        }
      });
  };
}

void addMultimem(DecodeTable &table) {
  table["multimem"] = [](Decoder &decoder) {
    auto effect = Effect(decoder.takeOne({"ld_reduce", "st", "red"}));
    return effect == Effect::Read ? decodeLoadReduce(decoder)
                                  : decodeBroadcast(decoder, effect);
  };
}

} // namespace commfuse::runtime::sim
