//===- Stopwatch.h - The time of a call in the steady state -----*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_STOPWATCH_H
#define COMMFUSE_TOOLS_RUN_STOPWATCH_H

#include "Participant.h"

#include "core/Basis.h"

#include <functional>

namespace commfuse::run {

/// Times calls in bursts, which hide the cost of waiting for a GPU. Every rank
/// must use its own in the same way.
class Stopwatch {
public:
  /// `enqueue` makes one call on `rank`.
  Stopwatch(Participant &member, CommfuseRank *rank, bool simulated,
            std::function<void()> enqueue, double burstMicroseconds = 20'000);

  void addBurst() { times.push_back(timeBurst()); }
  /// Per call, on the slowest rank.
  double medianMicroseconds();

  int timedCalls() const { return times.size() * burst; }

private:
  double timeBurst();

  Participant &member;
  CommfuseRank *rank;
  bool simulated;
  std::function<void()> enqueue;
  int burst = 1;
  std::vector<double> times;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_STOPWATCH_H
