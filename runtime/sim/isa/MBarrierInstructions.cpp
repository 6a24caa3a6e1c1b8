//===- MBarrierInstructions.cpp - The mbarrier instructions ---------------===//

#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Block.h"

namespace commfuse::runtime::sim {

static Address takeMBarrierAddress(Decoder &decoder) {
  Space space = decoder.takeSpace();
  decoder.require(decoder.take("b64") &&
                  (space == Space::Shared || space == Space::Generic));
  return decoder.address(space);
}

static Place locateOwnMBarrier(Warp &warp, unsigned lane,
                               const Address &address) {
  Place place = locateMBarrier(warp, lane, address);
  if (place.region != &warp.block.shared)
    warp.fault(lane, "the mbarrier must be in the block's own shared memory");
  return place;
}

/// mbarrier.init or mbarrier.inval.
static Action decodeLifetime(Decoder &decoder, bool begins) {
  Address address = takeMBarrierAddress(decoder);
  Reg count = begins ? decoder.source(kU32) : 0;
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      Place place = locateOwnMBarrier(warp, lane, address);
      synchronize(warp, place, MBarrier::kBytes,
                  warp.accessBy(maskOf(lane), Effect::Write), {});
      if (begins)
        warp.block.mbarriers.initialize(warp, lane, place, warp[count][lane]);
      else
        warp.block.mbarriers.invalidate(warp, lane, place);
    });
  };
}

static Action decodeExpect(Decoder &decoder) {
  Semantics semantics = Semantics::take(decoder, {Scope::Block});
  decoder.require(!semantics.acquires && !semantics.releases);
  Address address = takeMBarrierAddress(decoder);
  Reg bytes = decoder.source(kU32);
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      useMBarrier(warp, lane, locateMBarrier(warp, lane, address),
                  Effect::Update)
          .expectBytes(warp, lane, warp[bytes][lane]);
    });
  };
}

/// What the arrivals of `lanes` at one object release.
static Handover releaseOf(const Warp &warp, LaneMask lanes,
                          const Semantics &semantics, bool isRemote) {
  Handover released;
  // Asynchronous work that has been waited for is over, whatever the scope.
  // CUTLASS relies on that when it hands a stage back to another block.
  if (isRemote || !semantics.releases)
    released.always = warp.knowledgeOf(lanes).asynchronousPart();
  Scope needed = isRemote ? Scope::Cluster : Scope::Block;
  if (semantics.scope < needed)
    return released;
  Clock &rest = isRemote ? released.withinCluster : released.always;
  if (semantics.releases)
    rest = warp.pastOf(lanes);
  else
    forEachLane(lanes, [&](unsigned lane) {
      rest.join(warp.threads[lane].order.fenced[int(needed)]);
    });
  return released;
}

static Action decodeArrive(Decoder &decoder) {
  bool expects = decoder.take("expect_tx");
  Semantics semantics =
      Semantics::take(decoder, {.scope = Scope::Block, .releases = true});
  decoder.require(semantics.isStrong() && !semantics.acquires);
  Reg state = decoder.result();
  Address address = takeMBarrierAddress(decoder);
  Reg bytes = expects ? decoder.source(kU32) : 0;
  Reg count = !expects && decoder.hasOperand() ? decoder.source(kU32)
                                               : decoder.symbols.constant(1);
  return [=](Warp &warp, LaneMask lanes) {
    // Lanes that arrive at one object release together, in a single fact.
    std::map<MBarrier *, LaneMask> groups;
    std::array<MBarrier *, kWarpSize> objects;
    LaneMask remote = 0;
    forEachLane(lanes, [&](unsigned lane) {
      Place place = locateMBarrier(warp, lane, address);
      remote |= place.region == &warp.block.shared ? 0 : maskOf(lane);
      objects[lane] = &useMBarrier(warp, lane, place, Effect::Update);
      groups[objects[lane]] |= maskOf(lane);
    });
    forEachLane(lanes, [&](unsigned lane) {
      MBarrier &mbarrier = *objects[lane];
      Handover released;
      if (LaneMask group = groups[&mbarrier]; lane == firstLane(group))
        released = releaseOf(warp, group, semantics, remote & group);
      if (expects)
        mbarrier.expectBytes(warp, lane, warp[bytes][lane]);
      uint64_t phase = mbarrier.phase();
      mbarrier.arrive(warp, lane, warp[count][lane], released);
      warp[state][lane] = phase;
    });
  };
}

/// `asked` is a parity, or the state that an arrival returned.
static bool hasCompleted(const Warp &warp, unsigned lane,
                         const MBarrier &mbarrier, uint64_t asked,
                         bool isParity) {
  if (isParity && uint32_t(asked) > 1)
    warp.fault(lane, "a phase parity must be 0 or 1, not ", uint32_t(asked));
  if (!isParity && mbarrier.phase() - asked > 1)
    warp.fault(lane,
               "the state is not that of the current or the previous "
               "phase of ",
               mbarrier.describe());
  return (mbarrier.phase() ^ asked) & 1;
}

static void acquire(Warp &warp, LaneMask lanes, const Handover &released,
                    const Semantics &semantics) {
  Clock far =
      semantics.scope == Scope::Block ? Clock() : released.withinCluster;
  if (semantics.acquires)
    return warp.updateKnowledge(lanes, [&](Clock &known) {
      known.join(released.always);
      known.join(far);
    });
  forEachLane(lanes, [&](unsigned lane) {
    ClockPerScope &observed = warp.threads[lane].order.observed;
    observed[int(Scope::Block)].join(released.always);
    observed[int(Scope::Cluster)].join(far);
  });
}

/// A try_wait may give up at any time, so here it never blocks.
static Action decodeWait(Decoder &decoder, bool mayBlock) {
  bool isParity = decoder.take("parity");
  Semantics semantics =
      Semantics::take(decoder, {.scope = Scope::Block, .acquires = true});
  decoder.require(semantics.isStrong() && !semantics.releases);
  Reg target = decoder.result();
  Address address = takeMBarrierAddress(decoder);
  Reg asked = decoder.source(isParity ? kU32 : kU64);
  if (mayBlock && decoder.hasOperand())
    decoder.source(kU32);
  return [=](Warp &warp, LaneMask lanes) {
    std::map<MBarrier *, std::array<LaneMask, 2>> outcomes;
    forEachLane(lanes, [&](unsigned lane) {
      Place place = locateOwnMBarrier(warp, lane, address);
      MBarrier &mbarrier = useMBarrier(warp, lane, place, Effect::Read);
      bool done =
          hasCompleted(warp, lane, mbarrier, warp[asked][lane], isParity);
      warp[target][lane] = done;
      outcomes[&mbarrier][done] |= maskOf(lane);
      warp.notePoll(place, MBarrier::kBytes);
    });
    for (auto [mbarrier, outcome] : outcomes) {
      auto [failed, passed] = outcome;
      if (passed)
        acquire(warp, passed, mbarrier->acquire(), semantics);
      if (failed)
        mbarrier->landCopies(warp);
    }
  };
}

void addMBarrierInstructions(DecodeTable &table) {
  table["mbarrier"] = [](Decoder &decoder) {
    if (decoder.take("arrive"))
      return decodeArrive(decoder);
    if (decoder.take("expect_tx"))
      return decodeExpect(decoder);
    if (auto begins = decoder.takeAny({"inval", "init"}))
      return decodeLifetime(decoder, *begins);
    return decodeWait(decoder, decoder.takeOne({"test_wait", "try_wait"}));
  };
}

} // namespace commfuse::runtime::sim
