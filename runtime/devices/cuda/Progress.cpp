//===- Progress.cpp - Bounded waits for a stream --------------------------===//

#include "devices/cuda/Progress.h"

#include "core/Interruption.h"

namespace commfuse::runtime::cuda {

Progress::Progress(const Gpu &gpu, bool simulated,
                   std::function<void()> checkHealth)
    : gpu(gpu), simulated(simulated), checkHealth(std::move(checkHealth)) {
  while (spare.size() < kMarks)
    spare.push_back({gpu.createEvent()});
}

void Progress::mark(const Op *op) {
  std::scoped_lock lock(mutex);
  if (spare.empty())
    spare.push_back({gpu.createEvent()});
  gpu.check(gpu.driver.eventRecord(spare.front().event.get(), gpu.stream()),
            "record an event");
  spare.front().op = op;
  pending.splice(pending.end(), spare, spare.begin());
}

bool Progress::isDone(cu::Result result) const {
  if (result == cu::Result::NotReady)
    return false;
  gpu.check(result, "wait for the GPU");
  return true;
}

bool Progress::isFull() const {
  std::scoped_lock lock(mutex);
  return spare.empty() && !simulated;
}

const Op *Progress::pendingOp() const {
  std::scoped_lock lock(mutex);
  return pending.empty() ? nullptr : pending.front().op;
}

bool Progress::retire(bool isIdle) {
  size_t before = pending.size();
  while (!pending.empty() && (isIdle || isDone(gpu.driver.eventQuery(
                                            pending.front().event.get())))) {
    spare.splice(spare.end(), pending, pending.begin());
    lastMoved = Clock::now();
  }
  return pending.size() != before;
}

const Op *Progress::findStuckOp(Milliseconds patience) {
  std::scoped_lock lock(mutex);
  if (std::ranges::any_of(pending, &Mark::op))
    retire(/*isIdle=*/false);
  // Before the border of a call, the stream may be in the caller's own work.
  if (pending.empty() || !pending.front().op)
    lastMoved = Clock::now();
  else if (Clock::now() - lastMoved > patience)
    return pending.front().op;
  return nullptr;
}

bool Progress::wait(Milliseconds patience, size_t marksLeft) {
  for (Backoff backoff;; backoff.pause()) {
    Clock::time_point asked = Clock::now();
    bool idle = isDone(gpu.driver.streamQuery(gpu.stream()));
    // The simulator works inside the query, so that time is no stall.
    if (simulated)
      backoff.discount(Clock::now() - asked);
    checkHealth();
    if (!idle)
      Interruption::check();
    std::scoped_lock lock(mutex);
    if (retire(idle))
      backoff = {};
    if (idle || (marksLeft != 0 && pending.size() <= marksLeft))
      return true;
    if (backoff.elapsed() > patience)
      return false;
  }
}

} // namespace commfuse::runtime::cuda
