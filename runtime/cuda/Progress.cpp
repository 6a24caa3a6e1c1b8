//===- Progress.cpp - Bounded waits for a stream --------------------------===//

#include "cuda/Progress.h"

namespace commfuse::runtime::cuda {

void Progress::mark(const Op *op) {
  if (spareEvents.empty())
    spareEvents.push_back(gpu.createEvent());
  gpu.check(gpu.driver.eventRecord(spareEvents.back().get(), gpu.stream()),
            "record an event");
  pending.push_back({std::move(spareEvents.back()), op});
  spareEvents.pop_back();
}

bool Progress::isDone(cu::Result result) const {
  if (result == cu::Result::NotReady)
    return false;
  gpu.check(result, "wait for the GPU");
  return true;
}

void Progress::retireMark() {
  spareEvents.push_back(std::move(pending.front().event));
  pending.pop_front();
}

bool Progress::wait(Milliseconds patience, size_t marksLeft) {
  for (Backoff backoff;; backoff.pause()) {
    Clock::time_point asked = Clock::now();
    bool idle = isDone(gpu.driver.streamQuery(gpu.stream()));
    // The simulator works inside the query, so that time is no stall.
    if (simulated)
      backoff.discount(Clock::now() - asked);
    checkHealth();
    while (!pending.empty() && (idle || isDone(gpu.driver.eventQuery(
                                            pending.front().event.get())))) {
      retireMark();
      backoff = {};
    }
    if (idle || (marksLeft != 0 && pending.size() <= marksLeft))
      return true;
    if (backoff.elapsed() > patience)
      return false;
  }
}

} // namespace commfuse::runtime::cuda
