//===- Stream.h - Work that runs in order -----------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_STREAM_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_STREAM_H

#include "sim/machine/Gpu.h"
#include "sim/machine/World.h"

#include <deque>

namespace commfuse::runtime::sim {

class Stream;

class Operation {
public:
  virtual ~Operation() = default;

  /// Called while this is the head of `stream`, until it is done. What it
  /// learns it adds to the stream's clock.
  virtual Step step(Stream &stream) = 0;
  /// Whole lines.
  virtual void describeWaits(const Stream &stream, std::ostream &out) const {}

  bool done = false;
  /// What the host knew when it enqueued this.
  Clock enqueuedAfter;
};

class Stream {
public:
  Stream(World &world, Gpu &gpu, unsigned index)
      : world(world), gpu(gpu), agent(Agent::forStream(index)) {}

  void enqueue(std::shared_ptr<Operation> operation) {
    queue.push_back(std::move(operation));
  }
  bool isIdle() const { return queue.empty(); }

  Step step();
  void describeWaits(std::ostream &out) const;
  void dropWork();

  World &world;
  Gpu &gpu;
  const Agent agent;
  /// All that precedes the operation at the head.
  Clock known;

private:
  std::deque<std::shared_ptr<Operation>> queue;
  bool headHasStarted = false;
};

/// `clock` as work sees it that starts afterwards: the driver orders every
/// proxy.
Clock acrossAllProxies(Clock clock);

std::string describeDeadlock(std::string waits);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_STREAM_H
