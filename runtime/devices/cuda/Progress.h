//===- Progress.h - Bounded waits for a stream ------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_PROGRESS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_PROGRESS_H

#include "core/Device.h"
#include "devices/cuda/Gpu.h"

#include <list>
#include <mutex>

namespace commfuse::runtime::cuda {

/// Tells a long queue from a stuck one by the marks that the stream passes.
/// One thread marks and waits, and another may ask `findStuckOp`.
class Progress {
public:
  static constexpr size_t kMarks = 128;

  /// `checkHealth` is called between polls, and may throw.
  Progress(const Gpu &gpu, bool simulated, std::function<void()> checkHealth);

  /// Marks the end of `op`, which NCCL carries out, or else the border of a
  /// call.
  void mark(const Op *op);

  /// Waits until the stream is idle, or until at most `marksLeft` marks remain
  /// if that is not 0. Returns false once none was passed for `patience`.
  [[nodiscard]] bool wait(Milliseconds patience, size_t marksLeft = 0);

  /// Whether the caller should wait before it adds more work. The driver's
  /// queue is finite, and a launch into a full one blocks without a deadline.
  /// The simulator's has no bound, and moves only when it is waited for.
  bool isFull() const;
  /// Of the first mark that has not been passed. May be null.
  const Op *pendingOp() const;
  /// That op, if each of these calls has found the stream in it for `patience`.
  const Op *findStuckOp(Milliseconds patience);

private:
  struct Mark {
    Owned<cu::Event> event;
    const Op *op;
  };

  bool isDone(cu::Result result) const;
  /// Returns whether a mark has been passed.
  bool retire(bool isIdle);

  const Gpu &gpu;
  bool simulated;
  std::function<void()> checkHealth;
  /// Marks move between these, which allocates nothing.
  std::list<Mark> pending, spare;
  Clock::time_point lastMoved = Clock::now();
  mutable std::mutex mutex;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_PROGRESS_H
