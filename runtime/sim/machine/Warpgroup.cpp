//===- Warpgroup.cpp - The wgmma operations of four warps -----------------===//

#include "sim/machine/Warpgroup.h"

#include <algorithm>

namespace commfuse::runtime::sim {

uint64_t Warpgroup::issue(Warp &warp, std::vector<InFlightAccess> operands) {
  Member &member = memberOf(warp);
  unsigned line = warp.instruction().line;
  if (member.issued == forgotten + products.size())
    products.push_back({line});
  Product &next = product(member.issued);
  if (next.line != line)
    warp.fault(0, "another warp of the warpgroup issued the wgmma at PTX line ",
               next.line, " instead");
  ++next.warps;
  next.operands.insert(next.operands.end(), operands.begin(), operands.end());
  warp.noteEffect();
  return ++member.issued;
}

void Warpgroup::commit(const Warp &warp) {
  Member &member = memberOf(warp);
  member.groupEnds.push_back(member.issued);
}

void Warpgroup::wait(Warp &warp, size_t pending) {
  Member &member = memberOf(warp);
  uint64_t count = member.awaited;
  for (; member.groupEnds.size() > pending; member.groupEnds.pop_front())
    count = member.groupEnds.front();
  if (count > member.awaited)
    warp.suspendUntil([this, &warp, count] { return complete(warp, count); },
                      " for the rest of its warpgroup to issue the same wgmma");
}

bool Warpgroup::complete(Warp &warp, uint64_t count) {
  if (product(count - 1).warps < kWarpsPerGroup)
    return false;
  for (Member &member = memberOf(warp); member.awaited < count;) {
    Product &oldest = product(member.awaited++);
    if (oldest.settled != kInFlight)
      continue;
    for (InFlightAccess &operand : oldest.operands)
      operand.settleAs(warp.world, agent);
    oldest.settled = warp.world.ticker.advance();
  }
  Tick settled = product(count - 1).settled;
  warp.updateKnowledge(kAllLanes,
                       [&](Clock &known) { known.add(agent, settled); });
  warp.accumulators.noteAwaited(count);
  uint64_t byAll = std::ranges::min(members, {}, &Member::awaited).awaited;
  for (; forgotten < byAll; ++forgotten)
    products.pop_front();
  return true;
}

} // namespace commfuse::runtime::sim
