//===- Backoff.h - Pauses between the polls of a wait -----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_BACKOFF_H
#define COMMFUSE_RUNTIME_CORE_BACKOFF_H

#include <algorithm>
#include <chrono>
#include <thread>

namespace commfuse::runtime {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// Yields at first and then sleeps, so that a short wait ends promptly and a
/// long one leaves the core to the rank that is awaited.
class Backoff {
public:
  void pause() const {
    using namespace std::chrono_literals;
    Clock::duration waited = elapsed();
    if (waited < 1ms)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, 1ms));
  }

  Clock::duration elapsed() const { return Clock::now() - start; }

  /// Leaves `time` out of the wait.
  void discount(Clock::duration time) { start += time; }

private:
  Clock::time_point start = Clock::now();
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_BACKOFF_H
