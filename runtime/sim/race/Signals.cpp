//===- Signals.cpp - Release and acquire patterns, with scopes ------------===//

#include "sim/race/Signals.h"

#include <algorithm>
#include <utility>

namespace commfuse::runtime::sim {

static uint64_t audienceOf(const Access &access, unsigned scope) {
  if (Scope(scope) == Scope::Block)
    return access.agent.block().id();
  if (Scope(scope) == Scope::Cluster)
    return access.cluster().withLane(0).id();
  return Scope(scope) == Scope::Gpu ? 1 + access.gpu : 0;
}

void ThreadOrder::acquireFence(Scope scope) {
  for (unsigned level = 0; level <= unsigned(scope); ++level)
    known.join(std::exchange(observed[level], {}));
}

void ThreadOrder::releaseFence(Scope scope, const Clock &released) {
  std::fill_n(fenced.begin(), unsigned(scope) + 1, released);
}

void Signals::observe(uint64_t offset, const Access &read, bool acquires,
                      ThreadOrder &order) const {
  auto flag = flags.find(offset);
  if (flag == flags.end())
    return;
  for (unsigned level = 0; level <= unsigned(read.scope); ++level) {
    auto found = flag->second.released.find(audienceOf(read, level));
    if (found != flag->second.released.end())
      (acquires ? order.known : order.observed[level]).join(found->second);
  }
}

void Signals::publish(uint64_t offset, const Access &write,
                      const ClockPerScope &released) {
  if (released[0].empty() && !flags.contains(offset))
    return;
  Flag &flag = flags[offset];
  // Atomic updates, and the releasing thread's own stores, pass a release on.
  if (write.effect == Effect::Write) {
    if (write.agent != flag.writer.agent || write.lanes != flag.writer.lanes)
      flag.released.clear();
    flag.writer = write;
  } else if (!released[0].empty()) {
    flag.writer = {};
  }
  for (unsigned level = 0; level <= unsigned(write.scope); ++level)
    if (!released[level].empty())
      flag.released[audienceOf(write, level)].join(released[level]);
}

void Signals::clear(uint64_t offset, uint64_t bytes) {
  if (!flags.empty())
    flags.erase(flags.lower_bound(offset), flags.lower_bound(offset + bytes));
}

} // namespace commfuse::runtime::sim
