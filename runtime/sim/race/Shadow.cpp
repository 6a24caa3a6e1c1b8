//===- Shadow.cpp - The access history of a region of memory --------------===//
//
// Follows the chapter "Memory Consistency Model" of the PTX ISA manual: two
// accesses race if they overlap, one writes, they are not morally strong, and
// causality order does not relate them.
//
//===----------------------------------------------------------------------===//

#include "sim/race/Shadow.h"

#include <algorithm>
#include <span>

namespace commfuse::runtime::sim {

/// Beyond this many unordered reads of one granule, some are forgotten.
constexpr size_t kMaxHistory = 32;
/// Shorter histories are not worth searching for other warps' stale reads.
constexpr size_t kPruneHistory = 8;

static bool inScope(const Access &of, const Access &other) {
  return of.scope == Scope::System ||
         (of.scope == Scope::Gpu && of.gpu == other.gpu) ||
         (of.scope == Scope::Cluster && of.cluster() == other.cluster()) ||
         (of.scope == Scope::Block && of.agent.block() == other.agent.block());
}

static bool areMorallyStrong(const Access &a, const Access &b) {
  return inScope(a, b) && inScope(b, a) && a.bytes == b.bytes;
}

static bool precedes(const Access &earlier, const Access &access,
                     const Clock &known, Guarantee guarantee = Ordered) {
  if (earlier.tick == kInFlight)
    return false;
  if (known.covers(earlier.agent, earlier.tick, guarantee))
    return true;
  bool programOrderCounts = guarantee == Ordered;

  if (earlier.performer == Performer::Warp)
    return (programOrderCounts && earlier.agent == access.agent) ||
           known.coversAnyLane(earlier.agent, earlier.tick, guarantee);

  LaneMask unknown = earlier.lanes;
  if (programOrderCounts && earlier.agent == access.agent)
    unknown &= ~access.lanes;
  for (; unknown; unknown &= unknown - 1)
    if (!known.covers(earlier.agent.withLane(firstLane(unknown)), earlier.tick,
                      guarantee))
      return false;
  return earlier.lanes != 0;
}

/// A strong write precedes whatever follows a strong read of it.
static bool wasObserved(std::span<const Access> history, const Access &write,
                        const Access &access, const Clock &known) {
  return write.writes() &&
         std::any_of(&write + 1, history.data() + history.size(),
                     [&](const Access &read) {
                       return !read.writes() && areMorallyStrong(write, read) &&
                              precedes(read, access, known);
                     });
}

/// Compilers let several threads of a block store one value to one place.
static bool repeatsStore(const Access &earlier, const Access &access) {
  return access.redundant && earlier.effect == Effect::Write &&
         !earlier.isStrong() && earlier.tick != kInFlight &&
         earlier.line == access.line &&
         earlier.agent.block() == access.agent.block();
}

static bool crossesProxies(const Access &earlier, const Access &access) {
  // A finished asynchronous write has passed through its own proxy fence.
  if (!earlier.writes() || earlier.proxy == Proxy::Async)
    return false;
  // Triton's kernels feed wgmma from cp.async with no fence.
  if (access.proxy == Proxy::Async)
    return earlier.proxy != Proxy::CpAsync;
  return (earlier.proxy == Proxy::Multicast) !=
         (access.proxy == Proxy::Multicast);
}

/// Whether all that could race with `earlier` from now on races with `access`.
static bool supersedes(const Access &access, const Access &earlier,
                       const Clock &known, bool thorough) {
  if (access.writes() && !access.isStrong())
    return true;
  if (access.scope != earlier.scope || access.writes() != earlier.writes())
    return false;
  if (access.effect == Effect::Update && areMorallyStrong(earlier, access))
    return true;
  return (thorough || earlier.agent == access.agent) &&
         precedes(earlier, access, known);
}

Shadow::Shadow(uint64_t bytes, Guarantee asyncFence)
    : pages((bytes + kPageBytes - 1) / kPageBytes), asyncFence(asyncFence) {}

template <typename Fn>
void Shadow::forEachHistory(uint64_t offset, uint64_t bytes, Fn &&fn) {
  for (uint64_t end = offset + bytes; offset < end;) {
    Page &page = pages[offset / kPageBytes];
    bool whole = page.granules.empty() && offset % kPageBytes == 0 &&
                 end - offset >= kPageBytes;
    if (!whole && page.granules.empty())
      page.granules.assign(kPageBytes / kGranuleBytes, page.whole);
    uint64_t first = offset % kGranuleBytes;
    uint64_t count = std::min(kGranuleBytes - first, end - offset);
    History &history =
        whole ? page.whole : page.granules[offset % kPageBytes / kGranuleBytes];
    if (!fn(history, offset, uint16_t(((1u << count) - 1) << first)))
      return;
    offset += whole ? kPageBytes : count;
  }
}

std::optional<Conflict> Shadow::check(const History &history,
                                      const Access &access,
                                      const Clock &known) const {
  for (const Access &earlier : history) {
    if (!(earlier.bytes & access.bytes) ||
        !(earlier.writes() || access.writes()) ||
        areMorallyStrong(earlier, access) || repeatsStore(earlier, access))
      continue;
    if (!precedes(earlier, access, known) &&
        !wasObserved(history, earlier, access, known))
      return Conflict{Conflict::Race, earlier};
    if (access.proxy == Proxy::ReadOnly &&
        !known.covers(earlier.agent, earlier.tick, BeforeLaunch))
      return Conflict{Conflict::StaleRead, earlier};
    if (!crossesProxies(earlier, access))
      continue;
    bool isAsync = access.proxy == Proxy::Async;
    if (!precedes(earlier, access, known, isAsync ? asyncFence : AliasFenced))
      return Conflict{isAsync ? Conflict::MissingAsyncFence
                              : Conflict::MissingAliasFence,
                      earlier};
  }
  return std::nullopt;
}

void Shadow::append(History &history, const Access &access,
                    const Clock &known) {
  // Lanes that read one address in one instruction share a record.
  if (!history.empty() && access.effect == Effect::Read &&
      access.tick != kInFlight) {
    Access sibling = history.back();
    sibling.lanes = access.lanes;
    if (sibling == access) {
      history.back().lanes |= access.lanes;
      return;
    }
  }
  bool thorough = history.size() >= kPruneHistory;
  for (Access &earlier : history)
    if ((earlier.bytes & access.bytes) &&
        supersedes(access, earlier, known, thorough))
      earlier.bytes &= ~access.bytes;
  std::erase_if(history, [](const Access &earlier) { return !earlier.bytes; });
  if (history.size() >= kMaxHistory) {
    auto victim = history.begin() + ++evictions % history.size();
    if (!victim->writes() || victim->isStrong())
      history.erase(victim);
  }
  history.push_back(access);
}

std::optional<Conflict> Shadow::record(uint64_t offset, uint64_t bytes,
                                       Access access, const Clock &known) {
  std::optional<Conflict> conflict;
  forEachHistory(offset, bytes,
                 [&](History &history, uint64_t at, uint16_t mask) {
                   access.bytes = mask;
                   conflict = check(history, access, known);
                   if (conflict)
                     conflict->offset = at;
                   else
                     append(history, access, known);
                   return !conflict;
                 });
  return conflict;
}

void Shadow::settle(uint64_t offset, uint64_t bytes, const Access &issued,
                    Agent agent, Tick tick) {
  forEachHistory(offset, bytes, [&](History &history, uint64_t, uint16_t mask) {
    Access wanted = issued;
    wanted.bytes = mask;
    if (auto found = std::ranges::find(history, wanted);
        found != history.end()) {
      found->tick = tick;
      if (agent != issued.agent) {
        found->issuer = issued.thread();
        found->issuerRank = issued.block() - issued.clusterStart();
        found->lanes = 0;
        found->agent = agent;
      }
    }
    return true;
  });
}

} // namespace commfuse::runtime::sim
