//===- Operations.h - Copies, events and host tasks -------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_OPERATIONS_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_OPERATIONS_H

#include "sim/machine/Stream.h"

#include <chrono>

namespace commfuse::runtime::sim {

/// Device memory as a copy engine or the host sees it, in a stream's order.
class StreamMemory : public TaskMemory {
public:
  /// With `wordsAreStrong`, an aligned access of 4 or 8 bytes is strong at
  /// system scope, and such a write releases the stream's earlier work.
  StreamMemory(Stream &stream, const std::string &name, bool wordsAreStrong);

  std::span<const std::byte> read(cu::DevicePtr address, size_t bytes) override;
  std::span<std::byte> write(cu::DevicePtr address, size_t bytes) override;

private:
  std::span<std::byte> touch(uint64_t address, size_t bytes, Effect effect);

  Stream &stream;
  Counters &counters;
  uint32_t origin;
  bool wordsAreStrong;
};

/// A copy or a fill, which takes one step.
class CopyOperation : public Operation {
public:
  CopyOperation(std::string name, std::function<void(TaskMemory &)> copy)
      : name(std::move(name)), copy(std::move(copy)) {}

  Step step(Stream &stream) override;
  void describeWaits(const Stream &stream, std::ostream &out) const override;

  /// Whether it needs room for a small block.
  bool isKernel = false;
  /// The stream's clock once the copy is made.
  Clock finishedAt;

private:
  std::string name;
  std::function<void(TaskMemory &)> copy;
};

class RecordOperation : public Operation {
public:
  Step step(Stream &stream) override;

  Clock recorded;
  /// The host's time, as the simulator has none of its own.
  std::chrono::steady_clock::time_point time;
};

class WaitOperation : public Operation {
public:
  explicit WaitOperation(std::shared_ptr<const RecordOperation> record)
      : record(std::move(record)) {}

  Step step(Stream &stream) override;
  void describeWaits(const Stream &stream, std::ostream &out) const override;

private:
  std::shared_ptr<const RecordOperation> record;
};

/// What the parts of one host task share.
struct TaskProgress {
  std::shared_ptr<HostTask> task;
  int enqueued = 0, arrived = 0;
  bool finished = false;
  Clock known;
};

class TaskOperation : public Operation {
public:
  explicit TaskOperation(std::shared_ptr<TaskProgress> progress)
      : progress(std::move(progress)) {}

  Step step(Stream &stream) override;
  void describeWaits(const Stream &stream, std::ostream &out) const override;

private:
  std::shared_ptr<TaskProgress> progress;
  bool arrived = false;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_OPERATIONS_H
