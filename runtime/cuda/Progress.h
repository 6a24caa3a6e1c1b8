//===- Progress.h - Bounded waits for a stream ------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_PROGRESS_H
#define COMMFUSE_RUNTIME_CUDA_PROGRESS_H

#include "core/Device.h"
#include "cuda/Gpu.h"

#include <deque>

namespace commfuse::runtime::cuda {

/// Tells a long queue from a stuck one by the marks that the stream passes.
class Progress {
public:
  /// `checkHealth` is called between polls, and may throw.
  Progress(const Gpu &gpu, bool simulated, std::function<void()> checkHealth)
      : gpu(gpu), simulated(simulated), checkHealth(std::move(checkHealth)) {}

  /// Marks the end of `op`, or of a call if it is null.
  void mark(const Op *op);

  /// Waits until the stream is idle, or until at most `marksLeft` marks remain
  /// if that is not 0. Returns false once none was passed for `patience`.
  [[nodiscard]] bool wait(Milliseconds patience, size_t marksLeft = 0);

  size_t pendingMarks() const { return pending.size(); }
  /// Of the first mark that has not been passed. May be null.
  const Op *pendingOp() const {
    return pending.empty() ? nullptr : pending.front().op;
  }

private:
  struct Mark {
    Owned<cu::Event> event;
    const Op *op;
  };

  bool isDone(cu::Result result) const;
  void retireMark();

  const Gpu &gpu;
  bool simulated;
  std::function<void()> checkHealth;
  std::deque<Mark> pending;
  std::vector<Owned<cu::Event>> spareEvents;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_PROGRESS_H
