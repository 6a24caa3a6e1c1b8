//===- LoadsAndStores.cpp - The ld and st instructions --------------------===//

#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Launch.h"

#include <cstring>

namespace commfuse::runtime::sim {
namespace {

constexpr unsigned kMaxAccessBytes = 16;

struct Form {
  Semantics semantics;
  Space space;
  bool hasPolicy;
  unsigned length;
  Type type;

  explicit Form(Decoder &decoder)
      : semantics(Semantics::take(decoder, {})), space(decoder.takeSpace()),
        hasPolicy(takeCacheHints(decoder)), length(takeVectorLength(decoder)),
        type(decoder.takeType()) {
    decoder.require(type.bytes() && type.count == 1 &&
                    bytes() <= kMaxAccessBytes);
  }

  unsigned bytes() const { return length * type.bytes(); }

  /// Polls are left out of the counters, which would else vary with the seed.
  Places locate(Warp &warp, LaneMask lanes, const Address &address,
                Effect effect) const {
    Places places = locateAll(warp, lanes, address, bytes(), effect);
    if (effect != Effect::Read || !semantics.isStrong())
      warp.countRequest(places, lanes, bytes(), effect);
    return places;
  }
};

} // namespace

static Action decodeLoad(Decoder &decoder) {
  bool nonCoherent = decoder.take("nc") || decoder.base() == "ldu";
  Form form(decoder);
  decoder.require(!form.semantics.releases);
  std::vector<Reg> targets = decoder.results(form.length);
  Address address = decoder.address(form.space);
  if (form.hasPolicy)
    decoder.source(kU64);
  return [=](Warp &warp, LaneMask lanes) {
    Places places = form.locate(warp, lanes, address, Effect::Read);
    Access access = warp.accessBy(lanes);
    access.proxy = nonCoherent ? Proxy::ReadOnly : Proxy::Generic;
    unsigned size = form.type.bytes();
    forEachLane(lanes, [&](unsigned lane) {
      const Place &place = places[lane];
      access.lanes = maskOf(lane);
      synchronize(warp, place, form.bytes(), access, form.semantics);
      if (form.semantics.isStrong() && place.region)
        warp.notePoll(place, form.bytes());
      for (unsigned i = 0; i < form.length; ++i)
        warp[targets[i]][lane] =
            form.type.extend(readBits(place.data + i * size, size));
    });
  };
}

static Action decodeStore(Decoder &decoder) {
  Form form(decoder);
  decoder.require(!form.semantics.acquires && form.space != Space::Const);
  Address address = decoder.address(form.space);
  std::vector<Reg> values = decoder.sources(form.type, form.length);
  if (form.hasPolicy)
    decoder.source(kU64);
  return [=](Warp &warp, LaneMask lanes) {
    Places places = form.locate(warp, lanes, address, Effect::Write);
    forEachLane(lanes, [&](unsigned lane) {
      // Each element is written as 8 bytes; the next overwrites the excess.
      std::array<std::byte, kMaxAccessBytes + sizeof(uint64_t)> data;
      for (unsigned i = 0; i < form.length; ++i)
        std::memcpy(&data[i * form.type.bytes()], &warp[values[i]][lane],
                    sizeof(uint64_t));
      Access access = warp.accessBy(maskOf(lane), Effect::Write);
      access.redundant =
          !overwrite(warp, places[lane], data.data(), form.bytes());
      synchronize(warp, places[lane], form.bytes(), access, form.semantics);
    });
  };
}

static Action decodePrefetch(Decoder &decoder) {
  Space space = decoder.takeSpace();
  decoder.takeAny({"L1", "L2", "tensormap"});
  takeCacheHints(decoder);
  decoder.address(space);
  return [](Warp &, LaneMask) {};
}

void addLoadsAndStores(DecodeTable &table) {
  table["ld"] = table["ldu"] = decodeLoad;
  table["st"] = decodeStore;
  table["prefetch"] = decodePrefetch;
}

} // namespace commfuse::runtime::sim
