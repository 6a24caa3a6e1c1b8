//===- Machine.h - All GPUs and their streams -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_MACHINE_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_MACHINE_H

#include "sim/machine/Operations.h"

#include <chrono>

namespace commfuse::runtime::sim {

class Machine {
public:
  explicit Machine(const Options &options) : world(options) {}

  Stream &createStream(int gpu);
  /// The stream lives on until its work is done.
  void releaseStream(Stream &stream) { released.push_back(&stream); }
  void enqueue(Stream &stream, std::shared_ptr<Operation> operation);

  /// Runs until every stream is idle or stuck. Throws if a check fails.
  void advance();
  /// How long `advance` has found that nothing moves, although there is work.
  std::chrono::nanoseconds stuckFor() const;

  std::string describeWaits() const;
  void dropWork();

  World world;
  std::deque<Gpu> gpus;
  /// Host threads can synchronise unseen, so they share one clock.
  Clock hostKnows;

private:
  using WallClock = std::chrono::steady_clock;

  /// Returns whether anything came of it.
  bool runWhilePossible();

  std::vector<std::unique_ptr<Stream>> streams;
  std::vector<Stream *> released;
  unsigned streamsCreated = 0;
  size_t currentStream = Schedule::kNobody;
  std::optional<WallClock::time_point> stuckSince;
  WallClock::time_point timerUpdated;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_MACHINE_H
