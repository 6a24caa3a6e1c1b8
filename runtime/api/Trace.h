//===- Trace.h - A timeline of a rank's calls and ops -----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_API_TRACE_H
#define COMMFUSE_RUNTIME_API_TRACE_H

#include "core/Device.h"

namespace commfuse::runtime {

class Trace {
public:
  /// Of calls and ops together. Later ones are only counted.
  static constexpr size_t kMaxSpans = 100'000;

  /// A call of `function`, or else `op`.
  struct Subject {
    const FunctionSpec *function;
    const Op *op;
    int64_t batch;
    /// Whether it is the wait for `op`.
    bool isJoin = false;
  };

  /// `streams` is null if the device works on the calling thread.
  explicit Trace(std::unique_ptr<StreamClock> streams)
      : streams(std::move(streams)) {}

  template <typename Work>
  void record(Subject subject, Work work) {
    std::optional<size_t> span = open(subject);
    work();
    if (span)
      close(spans[*span]);
  }

  /// Waits for the recorded work, and returns Chrome's trace format.
  std::string finish(const CommfuseRankOptions &options);

private:
  struct Span {
    Subject subject;
    Track track = Track::Host;
    Clock::time_point hostStart, hostEnd;
    size_t startStamp = 0, endStamp = 0;
  };

  std::optional<size_t> open(Subject subject);
  void close(Span &span);

  std::unique_ptr<StreamClock> streams;
  Clock::time_point origin = Clock::now();
  /// The same moment, on a clock that other machines share.
  std::chrono::system_clock::time_point date = std::chrono::system_clock::now();
  std::vector<Span> spans;
  size_t dropped = 0;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_API_TRACE_H
