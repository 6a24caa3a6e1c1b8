//===- MBarriers.cpp - The mbarrier objects of a block --------------------===//

#include "sim/machine/MBarriers.h"

#include <cstring>

namespace commfuse::runtime::sim {

/// Of arrivals and of bytes alike.
constexpr int64_t kMaxCount = (1 << 20) - 1;

static void requireCount(const Warp &warp, unsigned lane, uint32_t count) {
  if (count < 1 || count > kMaxCount)
    warp.fault(lane, "an mbarrier's count must be 1 to ", kMaxCount, ", not ",
               count);
}

MBarrier::MBarrier(Warp &warp, unsigned lane, const Place &place,
                   uint32_t count)
    : place(place), block(warp.agent.block()), expected(count), pending(count) {
  requireCount(warp, lane, count);
  noteChange(warp);
}

void MBarrier::noteChange(Warp &warp) {
  if (!pending && !pendingBytes) {
    ++phases;
    pending = expected;
    completed = gathered;
    wasAwaited = false;
  }
  stamp = mixBits(stamp + 1);
  std::memcpy(place.data, &stamp, kBytes);
  warp.noteEffect();
  warp.world.noteProgress();
}

void MBarrier::expectBytes(Warp &warp, unsigned lane, uint32_t count) {
  pendingBytes += count;
  if (pendingBytes > kMaxCount)
    warp.fault(lane, "an mbarrier can expect at most ", kMaxCount,
               " bytes, not ", pendingBytes);
  noteChange(warp);
}

void MBarrier::arrive(Warp &warp, unsigned lane, uint32_t count,
                      const Handover &released) {
  requireCount(warp, lane, count);
  if (count > pending)
    warp.fault(lane, "too many arrivals at ", describe());
  if (!wasAwaited)
    warp.fault(lane, "arrival at ", describe(),
               ", although no thread has waited for the previous phase");
  pending -= count;
  gathered.always.join(released.always);
  gathered.withinCluster.join(released.withinCluster);
  if (warp.agent.block() != block)
    remoteArrivals.push_back(
        {warp.accessBy(maskOf(lane)), phases, warp.clusterArrivals});
  noteChange(warp);
}

void MBarrier::addCopy(Warp &warp, std::vector<Transfer> transfers,
                       uint32_t bytes) {
  copies.push_back({std::move(transfers), bytes});
  noteChange(warp);
}

void MBarrier::landCopies(Warp &warp) {
  World &world = warp.world;
  Agent agent = block.withMBarrier(place.offset());
  // If too few bytes were expected, the phase ends with copies still in flight.
  while (!pending && !copies.empty()) {
    auto copy = copies.begin() + world.schedule.below(copies.size());
    for (Transfer &transfer : copy->transfers) {
      transfer.move();
      transfer.source.settleAs(world, agent);
      transfer.target.settleAs(world, agent);
    }
    gathered.always.add(agent, world.ticker.advance());
    pendingBytes -= copy->bytes;
    copies.erase(copy);
    noteChange(warp);
  }
}

const Handover &MBarrier::acquire() {
  std::erase_if(remoteArrivals, [&](const RemoteArrival &arrival) {
    return arrival.phase < phases;
  });
  wasAwaited = true;
  return completed;
}

bool MBarrier::isIntact() const {
  return std::memcmp(place.data, &stamp, kBytes) == 0;
}

void MBarrier::requireNoCopies(const Warp &warp, unsigned lane,
                               const char *what) const {
  if (!copies.empty())
    warp.fault(lane, what, " while a copy is in flight to ", describe());
}

void MBarrier::requireNoStragglers(const Warp &warp,
                                   unsigned clusterWaits) const {
  for (const RemoteArrival &arrival : remoteArrivals)
    if (arrival.clusterArrivals >= clusterWaits)
      warp.fault(0, "the block could exit before an arrival at ", describe(),
                 "\n  from ", warp.world.identify(arrival.access));
}

std::string MBarrier::describe() const {
  return concat("the mbarrier at ",
                sim::describe(*place.region, place.offset()), " (phase ",
                phases, ", which lacks ", pending, " of ", expected,
                " arrivals and ", pendingBytes, " bytes)");
}

void MBarriers::initialize(Warp &warp, unsigned lane, const Place &place,
                           uint32_t count) {
  if (const MBarrier *old = find(place))
    old->requireNoCopies(warp, lane, "initialization");
  objects.insert_or_assign(place.data, MBarrier(warp, lane, place, count));
}

void MBarriers::invalidate(Warp &warp, unsigned lane, const Place &place) {
  at(warp, lane, place).requireNoCopies(warp, lane, "invalidation");
  objects.erase(place.data);
}

MBarrier &MBarriers::at(const Warp &warp, unsigned lane, const Place &place) {
  auto found = objects.find(place.data);
  if (found == objects.end() || !found->second.isIntact())
    warp.fault(lane, "there is no initialized mbarrier at ",
               describe(*place.region, place.offset()));
  return found->second;
}

const MBarrier *MBarriers::find(const Place &place) const {
  auto found = objects.find(place.data);
  return found == objects.end() ? nullptr : &found->second;
}

void MBarriers::noteBlockExit(const Warp &warp, unsigned clusterWaits) const {
  for (const auto &[data, object] : objects) {
    object.requireNoCopies(warp, 0, "the block exits");
    object.requireNoStragglers(warp, clusterWaits);
  }
}

} // namespace commfuse::runtime::sim
