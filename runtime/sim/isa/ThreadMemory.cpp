//===- ThreadMemory.cpp - A thread's checked accesses to memory -----------===//

#include "sim/isa/ThreadMemory.h"

#include "sim/machine/Launch.h"

#include <cstring>

namespace commfuse::runtime::sim {

Semantics Semantics::take(Decoder &decoder, Semantics fallback) {
  Semantics semantics = fallback;
  if (decoder.take("weak"))
    return {};
  if (decoder.take("volatile"))
    return {Scope::System};
  std::optional<unsigned> order =
      decoder.takeAny({"relaxed", "acquire", "release", "acq_rel"});
  if (order) {
    semantics.acquires = *order & 1;
    semantics.releases = *order & 2;
  }
  std::optional<unsigned> scope =
      decoder.takeAny({"cta", "cluster", "gpu", "sys"});
  if (scope)
    semantics.scope = Scope(*scope);
  decoder.require(fallback.isStrong() ||
                  order.has_value() == scope.has_value());
  return semantics;
}

bool takeCacheHints(Decoder &decoder) {
  bool hasPolicy = decoder.take("L2::cache_hint");
  decoder.takeAny({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  while (decoder.takePrefixed("L1::") || decoder.takePrefixed("L2::")) {
  }
  return hasPolicy;
}

unsigned takeVectorLength(Decoder &decoder) {
  std::optional<unsigned> length = decoder.takeAny({"v2", "v4", "v8"});
  return length ? 2 << *length : 1;
}

static Place locatePrivate(Warp &warp, unsigned lane, uint64_t offset,
                           unsigned bytes, std::span<std::byte> memory,
                           const char *what) {
  if (offset + bytes > memory.size())
    warp.fault(lane, "out-of-bounds access of ", bytes, " bytes: byte ", offset,
               " of ", memory.size(), " bytes of ", what);
  return {nullptr, memory.data() + offset};
}

static Place locateShared(Warp &warp, unsigned lane, uint64_t offset,
                          unsigned bytes, Space space) {
  Block *owner = &warp.block;
  if (uint64_t slot = offset / kClusterSlotBytes;
      slot && slot <= kMaxBlocksPerCluster + 1) {
    if (space != Space::Generic && !warp.instruction().reachesCluster)
      warp.fault(lane, "an address from mapa needs .shared::cluster");
    owner = &warp.block.cluster.runningBlock(warp, lane, slot - 1);
    offset %= kClusterSlotBytes;
  }
  Region &shared = owner->shared;
  uint64_t address = kSharedWindow + offset;
  if (!shared.holds(address, bytes))
    warp.fault(lane, "out-of-bounds access of ", bytes,
               " bytes: shared address ", hex(offset), " is byte ",
               int64_t(address - shared.base), " of the block's ",
               shared.bytes.size());
  return Place::in(shared, address);
}

Place locate(Warp &warp, unsigned lane, uint64_t address, Extent extent,
             Space space, Effect effect) {
  Space actual = space == Space::Global || space == Space::Const
                     ? Space::Global
                     : spaceOf(address);
  uint64_t offset = actual == Space::Global ? address : address % kWindowBytes;
  if (address % extent.alignment)
    warp.fault(lane, "misaligned access: address ", hex(offset),
               " is not a multiple of ", extent.alignment);

  if (actual == Space::Local)
    return locatePrivate(warp, lane, offset, extent.bytes,
                         warp.localMemory(lane), "local memory");
  if (actual == Space::Param) {
    if (effect != Effect::Read)
      warp.fault(lane, "a kernel's parameters are read-only");
    return locatePrivate(warp, lane, offset, extent.bytes,
                         warp.block.launch.parameters, "parameters");
  }
  if (actual == Space::Shared)
    return locateShared(warp, lane, offset, extent.bytes, space);
  Place place = warp.world.memory.find(address, extent.bytes);
  if (!place.region)
    warp.fault(lane, "out-of-bounds access of ", extent.bytes,
               " bytes: ", warp.world.memory.explain(address));
  return place;
}

Places locateAll(Warp &warp, LaneMask lanes, const Address &address,
                 unsigned bytes, Effect effect) {
  Places places;
  forEachLane(lanes, [&](unsigned lane) {
    places[lane] = locate(warp, lane, address.in(warp, lane), {bytes},
                          address.space, effect);
  });
  return places;
}

Place locateMBarrier(Warp &warp, unsigned lane, uint64_t generic, Space space) {
  if (spaceOf(generic) != Space::Shared)
    warp.fault(lane, "an mbarrier must be in shared memory");
  return locate(warp, lane, generic, {MBarrier::kBytes}, space, Effect::Update);
}

MBarrier &useMBarrier(Warp &warp, unsigned lane, const Place &place,
                      Effect effect) {
  MBarrier &mbarrier =
      warp.block.cluster.ownerOf(place).mbarriers.at(warp, lane, place);
  Access access = warp.accessBy(maskOf(lane), effect);
  access.scope = Scope::Cluster;
  warp.world.track(place, MBarrier::kBytes, access,
                   warp.threads[lane].order.known);
  return mbarrier;
}

InFlightAccess beginAsync(Warp &warp, unsigned lane, const Place &place,
                          unsigned bytes, Effect effect) {
  Access access = warp.accessBy(maskOf(lane), effect);
  access.proxy = Proxy::Async;
  return {warp.world, place, bytes, access, warp.threads[lane].order.known};
}

void synchronize(Warp &warp, const Place &place, unsigned bytes, Access access,
                 const Semantics &semantics) {
  if (!place.region)
    return;
  ThreadOrder &order = warp.threads[firstLane(access.lanes)].order;
  Signals &signals = place.region->signals;
  access.scope = semantics.scope;
  if (access.isStrong() && access.effect != Effect::Write && semantics.observes)
    signals.observe(place.offset(), access, semantics.acquires, order);
  warp.world.track(place, bytes, access, order.known);
  if (!access.writes())
    return;
  if (!access.isStrong())
    return signals.clear(place.offset(), bytes);
  ClockPerScope released = order.fenced;
  if (semantics.releases)
    released.fill(warp.pastOf(access.lanes));
  signals.publish(place.offset(), access, released);
}

bool overwrite(Warp &warp, const Place &place, const void *data,
               unsigned bytes) {
  if (std::memcmp(place.data, data, bytes) == 0)
    return false;
  std::memcpy(place.data, data, bytes);
  warp.noteEffect();
  if (place.region)
    warp.world.noteProgress();
  return true;
}

uint64_t readBits(const std::byte *data, unsigned bytes) {
  auto read = [&](auto value) -> uint64_t {
    std::memcpy(&value, data, sizeof(value));
    return value;
  };
  return bytes == 4   ? read(uint32_t{})
         : bytes == 2 ? read(uint16_t{})
         : bytes == 8 ? read(uint64_t{})
                      : read(uint8_t{});
}

} // namespace commfuse::runtime::sim
