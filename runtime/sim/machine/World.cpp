//===- World.cpp - The state that all simulated work shares ---------------===//

#include "sim/machine/World.h"

#include "core/Error.h"

namespace commfuse::runtime::sim {

uint32_t World::intern(const Origin &origin) {
  auto [entry, added] = originIds.emplace(origin, origins.size());
  if (added)
    origins.push_back(&entry->first);
  return entry->second;
}

Counters &World::countersOf(const std::string &name, int gpu) {
  Counters &found = counters[{name, gpu}];
  found.gpu = gpu;
  return found;
}

std::string World::identify(const Access &access) const {
  const Origin &origin = *origins[access.origin];
  if (access.agent.isStream())
    return concat(origin.name, ", rank ", int{access.gpu});
  return concat("kernel '", origin.name, "', PTX line ", unsigned{access.line},
                ", rank ", int{access.gpu}, ", block ",
                toString(positionIn(origin.grid, access.block())), ", thread ",
                toString(positionIn(origin.block, access.thread())));
}

static std::string describeKind(const Access &access) {
  static const char *const scopes[] = {".cta ", ".cluster ", ".gpu ", ".sys ",
                                       "weak "};
  static const char *const proxies[] = {"", "async-proxy ", "multimem ",
                                        "non-coherent ", "cp.async "};
  static const char *const effects[] = {"read", "write", "atomic update"};
  return concat(access.tick == kInFlight ? "in-flight " : "",
                scopes[int(access.scope)], proxies[int(access.proxy)],
                effects[int(access.effect)]);
}

void World::track(const Place &place, uint64_t bytes, const Access &access,
                  const Clock &known) {
  if (!options.checkRaces || !place.region)
    return;
  auto conflict =
      place.region->shadow.record(place.offset(), bytes, access, known);
  if (!conflict)
    return;
  static const char *const problems[] = {
      "data race", "missing fence.proxy.async", "missing fence.proxy.alias",
      "ld.global.nc of data written since the launch"};
  fail(problems[conflict->kind], " at ",
       describe(*place.region, conflict->offset),
       "\n  earlier: ", describeKind(conflict->earlier), " by ",
       identify(conflict->earlier), "\n  later: ", describeKind(access), " by ",
       identify(access));
}

} // namespace commfuse::runtime::sim
