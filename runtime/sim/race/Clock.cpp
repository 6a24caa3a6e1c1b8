//===- Clock.cpp - Vector clocks over a hierarchy of agents ---------------===//

#include "sim/race/Clock.h"

#include "core/Error.h"

#include <algorithm>

namespace commfuse::runtime::sim {

bool Agent::contains(Agent other) const {
  return *this == other || *this == other.stream() || *this == other.warp() ||
         (*this == other.block() && !other.isAsync());
}

static bool byAgent(const Fact &a, const Fact &b) { return a.agent < b.agent; }

static bool implies(const Fact &wider, const Fact &fact) {
  return wider.agent.contains(fact.agent) &&
         std::ranges::equal(wider.upTo, fact.upTo, std::greater_equal());
}

Clock::Clock(std::vector<Fact> unsorted) {
  std::ranges::sort(unsorted, byAgent);
  assign(unsorted);
}

void Clock::assign(const std::vector<Fact> &sorted) {
  std::vector<Fact> kept;
  kept.reserve(sorted.size());
  // The latest facts about a stream, a block and a warp.
  Fact stream, block, warp;
  for (const Fact &fact : sorted) {
    if (implies(stream, fact) || implies(block, fact) || implies(warp, fact))
      continue;
    if (kept.empty() || kept.back().agent != fact.agent)
      kept.push_back(fact);
    Fact &merged = kept.back();
    for (unsigned i = 0; i < GuaranteeCount; ++i)
      merged.upTo[i] = std::max(merged.upTo[i], fact.upTo[i]);
    if (fact.agent.isStream())
      stream = merged;
    else if (fact.agent == fact.agent.block())
      block = merged;
    else if (fact.agent == fact.agent.warp())
      warp = merged;
  }
  if (!kept.empty() && (!facts || !std::ranges::equal(*facts, kept)))
    facts = std::allocate_shared<Facts>(HistoryAllocator<Facts>(), kept.begin(),
                                        kept.end());
}

void Clock::join(const Clock &other) {
  if (other.empty() || isSameAs(other))
    return;
  if (empty()) {
    facts = other.facts;
    return;
  }
  std::vector<Fact> merged(facts->size() + other.facts->size());
  std::ranges::merge(*facts, *other.facts, merged.begin(), byAgent);
  assign(merged);
}

void Clock::add(Agent agent, Tick tick, Guarantee guarantee) {
  Fact fact{agent};
  fact.upTo[guarantee] = tick;
  join(Clock({fact}));
}

void Clock::fence(Guarantee guarantee) {
  if (empty())
    return;
  std::vector<Fact> fenced(facts->begin(), facts->end());
  for (Fact &fact : fenced)
    fact.upTo[guarantee] = std::max(fact.upTo[guarantee], fact.upTo[Ordered]);
  assign(fenced);
}

Clock Clock::asynchronousPart() const {
  std::vector<Fact> part;
  if (!empty())
    std::ranges::copy_if(*facts, std::back_inserter(part),
                         [](const Fact &fact) { return fact.agent.isAsync(); });
  return Clock(std::move(part));
}

bool Clock::covers(Agent agent, Tick tick, Guarantee guarantee) const {
  if (empty())
    return false;
  auto from = facts->begin();
  for (Agent wider : {agent.stream(), agent.block(), agent.warp(), agent}) {
    from = std::lower_bound(from, facts->end(), Fact{wider}, byAgent);
    if (from == facts->end())
      return false;
    if (from->upTo[guarantee] >= tick && from->agent.contains(agent))
      return true;
  }
  return false;
}

bool Clock::coversAnyLane(Agent warp, Tick tick, Guarantee guarantee) const {
  if (empty())
    return false;
  if (covers(warp, tick, guarantee))
    return true;
  auto fact = std::ranges::lower_bound(*facts, Fact{warp}, byAgent);
  for (; fact != facts->end() && warp.contains(fact->agent); ++fact)
    if (fact->upTo[guarantee] >= tick)
      return true;
  return false;
}

Tick Ticker::advance() {
  if (current == ~Tick{0} - 1)
    fail("the simulator's clock has run out after ", current,
         " synchronisations");
  return current++;
}

} // namespace commfuse::runtime::sim
