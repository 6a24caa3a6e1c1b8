//===- Interruption.h - The caller's way to end a long wait -----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_INTERRUPTION_H
#define COMMFUSE_RUNTIME_CORE_INTERRUPTION_H

#include "commfuse-rt/Runtime.h"
#include "core/Backoff.h"
#include "core/Error.h"

#include <utility>

namespace commfuse::runtime {

/// While one exists, its thread's waits for other ranks ask the caller whether
/// to go on.
class Interruption {
public:
  explicit Interruption(const CommfuseRankOptions &options)
      : options(options), outer(std::exchange(current, this)) {}
  Interruption(const Interruption &) = delete;
  ~Interruption() { current = outer; }

  /// Cheap enough for every poll. Once true, it stays so.
  static bool isRequested() { return current && current->ask(); }

  static void check() {
    if (isRequested())
      fail("interrupted while waiting for another rank");
  }

private:
  bool ask() {
    constexpr Milliseconds kInterval(20);
    if (!options.isInterrupted || wasRequested)
      return wasRequested;
    Clock::time_point now = Clock::now();
    if (now < nextTime)
      return false;
    // A short wait asks nothing.
    bool isFirst =
        std::exchange(nextTime, now + kInterval) == Clock::time_point();
    return wasRequested =
               !isFirst && options.isInterrupted(options.interruptContext) != 0;
  }

  static inline thread_local Interruption *current = nullptr;
  const CommfuseRankOptions &options;
  Interruption *outer;
  Clock::time_point nextTime;
  bool wasRequested = false;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_INTERRUPTION_H
