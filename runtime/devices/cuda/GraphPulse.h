//===- GraphPulse.h - Progress within the caller's graphs -------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_GRAPHPULSE_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_GRAPHPULSE_H

#include "core/Device.h"
#include "devices/cuda/Gpu.h"

namespace commfuse::runtime::cuda {

/// The runtime does not see the launch of a graph that the caller has captured,
/// and its events cannot be queried. So the graph writes to a word on the host.
/// Every launch writes the same values, so the watchdog marks each that it has
/// seen.
class GraphPulse {
public:
  explicit GraphPulse(const Gpu &gpu) : gpu(gpu), words(gpu, 1) {}

  /// At the start of a call that uses NCCL, and after each of those ops.
  void beat() const { write(kMoved); }
  void endCall() const { write(kIdle); }

  /// Whether each of these calls has found a call without a beat for
  /// `patience`. For one thread.
  bool isStuck(Milliseconds patience) {
    uint64_t found = kMoved;
    if (words[0].compare_exchange_strong(found, kSeen) || found == kIdle)
      lastMoved = Clock::now();
    return Clock::now() - lastMoved > patience;
  }

private:
  static constexpr uint32_t kIdle = 0, kMoved = 1, kSeen = 2;

  void write(uint32_t value) const {
    gpu.check(
        gpu.driver.streamWriteValue32(gpu.stream(), words.onGpu(0), value, 0),
        "mark a graph's progress");
  }

  const Gpu &gpu;
  PinnedWords words;
  Clock::time_point lastMoved = Clock::now();
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_GRAPHPULSE_H
