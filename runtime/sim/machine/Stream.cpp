//===- Stream.cpp - Work that runs in order -------------------------------===//

#include "sim/machine/Stream.h"

namespace commfuse::runtime::sim {

Clock acrossAllProxies(Clock clock) {
  for (Guarantee guarantee :
       {SharedAsyncFenced, GlobalAsyncFenced, AliasFenced, BeforeLaunch})
    clock.fence(guarantee);
  return clock;
}

std::string describeDeadlock(std::string waits) {
  if (waits.ends_with('\n'))
    waits.pop_back();
  return "deadlock:\n" + waits;
}

Step Stream::step() {
  if (queue.empty())
    return Step::Blocked;
  Operation &head = *queue.front();
  if (!headHasStarted)
    known.join(head.enqueuedAfter);
  headHasStarted = true;
  Step result = head.step(*this);
  if (!head.done)
    return result;
  known.add(agent, world.ticker.advance());
  queue.pop_front();
  headHasStarted = false;
  return Step::Ran;
}

void Stream::dropWork() {
  // Events and queries may hold on to these.
  for (const auto &operation : queue)
    operation->done = true;
  queue.clear();
  headHasStarted = false;
}

void Stream::describeWaits(std::ostream &out) const {
  if (!queue.empty())
    queue.front()->describeWaits(*this, out);
}

} // namespace commfuse::runtime::sim
