//===- Atomics.cpp - The atom and red instructions ------------------------===//

#include "sim/isa/Reduction.h"
#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Launch.h"

namespace commfuse::runtime::sim {

static Action decodeAtomic(Decoder &decoder) {
  bool returnsOld = decoder.base() == "atom";
  Semantics semantics = Semantics::take(decoder, {Scope::Gpu});
  semantics.observes = returnsOld;
  Space space = decoder.takeSpace();
  bool hasPolicy = takeCacheHints(decoder);
  unsigned length = takeVectorLength(decoder);
  bool compares = returnsOld && decoder.take("cas");
  Combiner combine = compares ? Combiner{Combiner::Exchange, decoder.takeType()}
                              : Combiner::take(decoder);
  Type type = combine.type;
  unsigned size = type.bytes(), bytes = length * size;
  decoder.require(semantics.isStrong() && (returnsOld || !semantics.acquires) &&
                  size && bytes <= 16);

  std::vector<Reg> olds =
      returnsOld ? decoder.results(length) : std::vector<Reg>();
  Address address = decoder.address(space);
  Reg expected = compares ? decoder.source(type) : 0;
  std::vector<Reg> operands = decoder.sources(type, length);
  if (hasPolicy)
    decoder.source(kU64);

  return [=](Warp &warp, LaneMask lanes) {
    Places places = locateAll(warp, lanes, address, bytes, Effect::Update);
    LaneMask changed = 0;
    forEachLane(lanes, [&](unsigned lane) {
      // Each element of a vector is an atomic access of its own.
      for (unsigned i = 0; i < length; ++i) {
        Place place = places[lane] + i * size;
        uint64_t old = readBits(place.data, size);
        bool writes = !compares || old == type.truncate(warp[expected][lane]);
        uint64_t updated = writes ? combine(old, warp[operands[i]][lane]) : old;
        Access access =
            warp.accessBy(maskOf(lane), writes ? Effect::Update : Effect::Read);
        synchronize(warp, place, size, access, semantics);
        if (overwrite(warp, place, &updated, size))
          changed |= maskOf(lane);
        else if (returnsOld && place.region)
          warp.notePoll(place, size);
        if (returnsOld)
          warp[olds[i]][lane] = old;
      }
    });
    if (changed)
      warp.noteEffect();
    warp.countRequest(places, changed, bytes, Effect::Update);
  };
}

void addAtomics(DecodeTable &table) {
  table["atom"] = table["red"] = decodeAtomic;
}

} // namespace commfuse::runtime::sim
