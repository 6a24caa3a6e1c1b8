//===- StreamClock.h - When enqueued work ran -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_STREAMCLOCK_H
#define COMMFUSE_RUNTIME_CORE_STREAMCLOCK_H

#include <cstddef>
#include <vector>

namespace commfuse::runtime {

/// The rows of a rank in a trace.
enum class Track { Host, Stream, Communication, Lookups };

/// Times the work of a device that runs behind the host. Its origin is the end
/// of its construction.
class StreamClock {
public:
  virtual ~StreamClock() = default;

  /// False while work goes into a graph, and does not run.
  virtual bool isRunning() const = 0;

  /// These two enqueue a stamp before or after work on `track`, and return its
  /// place in the result of `read`.
  virtual size_t stampStart(Track track) = 0;
  virtual size_t stampEnd(Track track) = 0;

  /// Waits for all stamps, and returns their microseconds since the origin.
  virtual std::vector<double> read() = 0;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_STREAMCLOCK_H
