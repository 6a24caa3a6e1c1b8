//===- Stopwatch.cpp - The time of a call in the steady state -------------===//

#include "Stopwatch.h"

#include "core/Backoff.h"

namespace commfuse::run {

Stopwatch::Stopwatch(Participant &member, CommfuseRank *rank, bool simulated,
                     std::function<void()> enqueue, double burstMicroseconds)
    : member(member), rank(rank), simulated(simulated),
      enqueue(std::move(enqueue)) {
  if (simulated)
    return;
  // One call's time is mostly the wait for it, so the guess takes two steps.
  for (double length : {burstMicroseconds / 4, burstMicroseconds})
    burst = std::clamp(length / member.maximum(timeBurst()), 1.0, 2000.0);
}

double Stopwatch::timeBurst() {
  member.barrier();
  // The barrier wakes the ranks at different times. An untimed call lines
  // them up, except on the simulator, where they take turns.
  if (!simulated) {
    enqueue();
    check(commfuseWait(rank));
  }
  Clock::time_point start = Clock::now();
  for (int call = 0; call < burst; ++call)
    enqueue();
  if (simulated)
    member.barrier();
  check(commfuseWait(rank));
  return std::chrono::duration<double, std::micro>(Clock::now() - start)
             .count() /
         burst;
}

double Stopwatch::medianMicroseconds() {
  std::ranges::sort(times);
  return member.maximum(times[times.size() / 2]);
}

} // namespace commfuse::run
