//===- Barriers.cpp - The numbered barriers of a block --------------------===//

#include "sim/machine/Barriers.h"

#include <algorithm>

namespace commfuse::runtime::sim {

unsigned Barriers::warpsNeededBy(const Barrier &barrier) const {
  return barrier.threads ? *barrier.threads / kWarpSize : liveWarps;
}

void Barriers::arrive(Warp &warp, Arrival arrival) {
  LaneMask lanes = warp.liveLanes();
  if (arrival.id >= kCount)
    warp.fault(firstLane(lanes), "there is no barrier ", arrival.id);
  if (arrival.threads && (!*arrival.threads || *arrival.threads % kWarpSize))
    warp.fault(
        firstLane(lanes),
        "a barrier's thread count must be a positive multiple of 32, not ",
        *arrival.threads);

  Barrier &barrier = barriers[arrival.id];
  unsigned everyone = warps * kWarpSize;
  if (barrier.arrivedWarps &&
      barrier.threads.value_or(everyone) != arrival.threads.value_or(everyone))
    warp.fault(firstLane(lanes), "threads disagree on the count of barrier ",
               arrival.id, ": ", barrier.threads.value_or(everyone), " and ",
               arrival.threads.value_or(everyone));
  barrier.threads = arrival.threads;
  ++barrier.arrivedWarps;
  barrier.tally.threads += std::popcount(lanes);
  barrier.tally.votes += std::popcount(lanes & arrival.votes);
  barrier.known.join(warp.knowledgeOf(lanes));
  std::ranges::copy(warp.factsAbout(lanes), std::back_inserter(barrier.facts));
  warp.noteEffect();
  if (arrival.waits) {
    warp.suspend();
    barrier.waiters.emplace_back(&warp, std::move(arrival));
  }
  releaseIfComplete(barrier);
}

void Barriers::noteWarpExit() {
  --liveWarps;
  for (Barrier &barrier : barriers)
    releaseIfComplete(barrier);
}

void Barriers::releaseIfComplete(Barrier &barrier) {
  if (!barrier.arrivedWarps || barrier.arrivedWarps < warpsNeededBy(barrier))
    return;
  auto isAboutWarp = [](const Fact &fact) {
    return fact.agent == fact.agent.warp();
  };
  if (barrier.waiters.size() == warps &&
      std::ranges::all_of(barrier.facts, isAboutWarp))
    barrier.facts = {
        {barrier.facts.back().agent.block(), barrier.facts.back().upTo}};
  barrier.known.join(Clock(std::move(barrier.facts)));
  for (auto &[warp, arrival] : barrier.waiters) {
    warp->learn(warp->liveLanes(), barrier.known);
    warp->resume();
    if (arrival.onRelease)
      arrival.onRelease(*warp, barrier.tally);
  }
  barrier = {};
}

std::string Barriers::describeWait(const Warp &warp) const {
  for (const Barrier &barrier : barriers)
    for (const auto &[waiter, arrival] : barrier.waiters)
      if (waiter == &warp)
        return concat(" at barrier ", arrival.id, ", which ",
                      barrier.arrivedWarps, " of ", warpsNeededBy(barrier),
                      " warps have reached");
  return "";
}

} // namespace commfuse::runtime::sim
