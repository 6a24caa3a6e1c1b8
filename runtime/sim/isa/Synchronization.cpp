//===- Synchronization.cpp - Barriers and fences --------------------------===//

#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Block.h"

namespace commfuse::runtime::sim {

static Action decodeWarpBarrier(Decoder &decoder) {
  decoder.require(decoder.take("sync"));
  Reg members = decoder.source(kU32);
  decoder.gatherMembers(members);
  decoder.instruction.meetsAnywhere = true;
  return [=](Warp &warp, LaneMask lanes) {
    while (lanes) {
      LaneMask group =
          (warp[members][firstLane(lanes)] | maskOf(firstLane(lanes))) & lanes;
      warp.learn(group, warp.pastOf(group));
      lanes &= ~group;
    }
  };
}

static Action decodeBarrier(Decoder &decoder) {
  if (decoder.take("warp"))
    return decodeWarpBarrier(decoder);
  if (decoder.take("cluster"))
    return decodeClusterBarrier(decoder);
  enum { Sync, Arrive, Reduce };
  decoder.take("cta");
  unsigned mode = decoder.takeOne({"sync", "arrive", "red"});
  bool aligned = decoder.take("aligned") || decoder.base() == "bar";
  decoder.gatherWarp();
  decoder.instruction.meetsAnywhere = !aligned && mode == Sync;

  std::function<void(Warp &, Barriers::Tally)> onRelease;
  if (mode == Reduce) {
    unsigned reduction = decoder.takeOne({"popc", "and", "or"});
    decoder.takeType();
    onRelease = [reduction, target = decoder.result()](Warp &warp,
                                                       Barriers::Tally tally) {
      uint64_t value =
          std::array<uint64_t, 3>{tally.votes, tally.votes == tally.threads,
                                  tally.votes > 0}[reduction];
      forEachLane(warp.liveLanes(),
                  [&](unsigned lane) { warp[target][lane] = value; });
    };
  }
  Reg id = decoder.source(kU32);
  std::optional<Reg> threads;
  if (decoder.hasOperand(mode == Reduce) || mode == Arrive)
    threads = decoder.source(kU32);
  Predicate vote = mode == Reduce ? decoder.predicate(decoder.next())
                                  : Predicate{decoder.symbols.constant(0)};

  return [=](Warp &warp, LaneMask lanes) {
    Barriers::Arrival arrival{uint32_t(warp[id][firstLane(lanes)]),
                              std::nullopt, mode != Arrive, warp.evaluate(vote),
                              onRelease};
    if (threads)
      arrival.threads = warp[*threads][firstLane(lanes)];
    warp.block.barriers.arrive(warp, std::move(arrival));
  };
}

static Action memoryFence(Semantics semantics) {
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      ThreadOrder &order = warp.threads[lane].order;
      if (semantics.acquires)
        order.acquireFence(semantics.scope);
      if (semantics.releases)
        order.releaseFence(semantics.scope, warp.pastOf(maskOf(lane)));
    });
  };
}

static Action decodeTensorMapFence(Decoder &decoder) {
  Semantics semantics = Semantics::take(decoder, {});
  decoder.require(semantics.acquires && !semantics.releases);
  Address address = decoder.address(Space::Generic);
  decoder.require(decoder.literal() == sizeof(cu::TensorMap));
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      warp.block.acquiredTensorMaps.insert(address.in(warp, lane));
    });
  };
}

static Action decodeProxyFence(Decoder &decoder) {
  if (decoder.take("tensormap::generic"))
    return decodeTensorMapFence(decoder);
  std::vector<Guarantee> guarantees = {AliasFenced};
  if (decoder.takeOne({"alias", "async"})) {
    Space space = decoder.takeSpace();
    guarantees.clear();
    if (space != Space::Global)
      guarantees.push_back(SharedAsyncFenced);
    if (space != Space::Shared)
      guarantees.push_back(GlobalAsyncFenced);
  }
  return [=](Warp &warp, LaneMask lanes) {
    for (Guarantee guarantee : guarantees) {
      Clock own(warp.factsAbout(lanes, guarantee));
      warp.updateKnowledge(lanes, [&](Clock &known) {
        known.fence(guarantee);
        known.join(own);
      });
    }
  };
}

static Action decodeFence(Decoder &decoder) {
  if (decoder.take("proxy"))
    return decodeProxyFence(decoder);
  // It is taken to release all earlier accesses, not just initializations.
  if (decoder.take("mbarrier_init")) {
    decoder.require(decoder.take("release") && decoder.take("cluster"));
    return memoryFence({.scope = Scope::Cluster, .releases = true});
  }
  decoder.take("sc");
  Semantics semantics = Semantics::take(decoder, {Scope::Gpu, true, true});
  decoder.require(semantics.isStrong());
  return memoryFence(semantics);
}

void addSynchronization(DecodeTable &table) {
  table["bar"] = table["barrier"] = decodeBarrier;
  table["fence"] = decodeFence;
  table["membar"] = [](Decoder &decoder) {
    if (decoder.take("proxy"))
      return decodeProxyFence(decoder);
    static constexpr Scope scopes[] = {Scope::Block, Scope::Gpu, Scope::System};
    return memoryFence(
        {scopes[decoder.takeOne({"cta", "gl", "sys"})], true, true});
  };
  // The kernel before has always ended.
  table["griddepcontrol"] = [](Decoder &decoder) -> Action {
    decoder.takeOne({"wait", "launch_dependents"});
    return [](Warp &, LaneMask) {};
  };
  table["nanosleep"] = [](Decoder &decoder) -> Action {
    decoder.source(decoder.takeType());
    return [](Warp &, LaneMask) {};
  };
  table["trap"] = [](Decoder &) -> Action {
    return [](Warp &warp, LaneMask lanes) {
      warp.fault(firstLane(lanes), "the kernel trapped");
    };
  };
}

} // namespace commfuse::runtime::sim
