//===- Progress.h - Bounded waits for a stream ------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_PROGRESS_H
#define COMMFUSE_RUNTIME_CUDA_PROGRESS_H

#include "core/Device.h"
#include "cuda/Gpu.h"

#include <list>

namespace commfuse::runtime::cuda {

/// Tells a long queue from a stuck one by the marks that the stream passes.
class Progress {
public:
  static constexpr size_t kMarks = 64;

  /// `checkHealth` is called between polls, and may throw.
  Progress(const Gpu &gpu, bool simulated, std::function<void()> checkHealth);

  /// Marks the end of `op`, or of a call if it is null.
  void mark(const Op *op);

  /// Waits until the stream is idle, or until at most `marksLeft` marks remain
  /// if that is not 0. Returns false once none was passed for `patience`.
  [[nodiscard]] bool wait(Milliseconds patience, size_t marksLeft = 0);

  /// Whether the caller should wait before it adds more work. The driver's
  /// queue is finite, and a launch into a full one blocks without a deadline.
  /// The simulator's has no bound, and moves only when it is waited for.
  bool isFull() const { return spare.empty() && !simulated; }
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

  const Gpu &gpu;
  bool simulated;
  std::function<void()> checkHealth;
  /// Marks move between these, which allocates nothing.
  std::list<Mark> pending, spare;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_PROGRESS_H
