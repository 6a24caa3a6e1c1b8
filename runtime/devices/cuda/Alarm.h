//===- Alarm.h - How the host learns of a GPU's failures --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_ALARM_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_ALARM_H

#include "devices/cuda/Gpu.h"

namespace commfuse::runtime::cuda {

/// Kernels copy a rank's failure and fault words to the host's memory as they
/// set them. So a call can test them without a wait, and a sound call pays
/// nothing.
class Alarm {
public:
  explicit Alarm(Gpu &gpu);

  /// As far as the host has seen them.
  uint64_t failure() const { return words[kFailure]; }
  uint64_t fault() const { return words[kFault]; }
  bool isRaised() const { return failure() != 0 || fault() != 0; }

  /// Whether a GPU that gives up ends the context, so that the caller's own
  /// wait fails too. It holds for work that is already enqueued.
  bool traps() const { return words[kTraps] != 0; }
  void setTraps(bool enabled) { words[kTraps] = enabled; }
  void clearFailure() { words[kFailure] = 0; }

  /// For kernels' parameters.
  Address hostFailure() const { return words.onGpu(kFailure); }
  Address hostTraps() const { return words.onGpu(kTraps); }
  Address faultState() const { return state; }

  /// Enqueues a kernel that ends the context unless the word there is zero.
  void trapIfSet(Address word) const { launchTrap(word, gpu.stream()); }

  /// These three overtake the rank's work, and any thread may call them.
  void trap() const;
  void stopUpdates() const;
  void setWord(Address word, uint64_t value) const;

private:
  enum { kFailure, kFault, kTraps, kAlwaysSet, kWords };

  void launchTrap(Address word, cu::Stream stream) const;
  /// Calls `enqueue` with a new stream, and waits a short time for that.
  void overtake(const std::function<void(cu::Stream)> &enqueue) const;

  Gpu &gpu;
  PinnedWords words;
  Allocations memory;
  Address state;
  Owned<cu::Module> module;
  cu::Function trapKernel = nullptr;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_ALARM_H
