//===- Machine.cpp - All GPUs and their streams ---------------------------===//

#include "sim/machine/Machine.h"

#include "core/Error.h"

#include <algorithm>

namespace commfuse::runtime::sim {

/// After this much work to no effect, the machine counts as stuck even though
/// no loop has been proved to spin.
constexpr uint64_t kMaxFruitlessWork = 4'000'000;

Stream &Machine::createStream(int gpu) {
  if (streamsCreated == Agent::kMaxStreams)
    fail("the simulator cannot create more than ", Agent::kMaxStreams,
         " streams");
  return *streams.emplace_back(
      std::make_unique<Stream>(world, gpus[gpu], streamsCreated++));
}

void Machine::enqueue(Stream &stream, std::shared_ptr<Operation> operation) {
  operation->enqueuedAfter = hostKnows;
  stream.enqueue(std::move(operation));
}

bool Machine::runWhilePossible() {
  world.fruitlessWork = 0;
  uint64_t progressBefore = world.progress;
  while (world.fruitlessWork < kMaxFruitlessWork &&
         world.schedule.stepOne(
             currentStream, streams.size(),
             [&](size_t stream) { return streams[stream]->step(); }) !=
             Step::Blocked) {
  }
  return world.progress != progressBefore;
}

void Machine::advance() {
  bool moved = runWhilePossible();
  if (!moved && stuckSince) {
    world.nanoseconds +=
        std::chrono::nanoseconds(WallClock::now() - timerUpdated).count();
    timerUpdated = WallClock::now();
    moved = runWhilePossible();
  }
  if (moved || !stuckSince)
    stuckSince = timerUpdated = WallClock::now();
  if (!std::ranges::all_of(streams, &Stream::isIdle))
    return;
  stuckSince.reset();
  world.memory.reclaim();
  std::erase_if(streams, [&](const auto &stream) {
    return std::ranges::count(released, stream.get());
  });
  released.clear();
}

void Machine::dropWork() {
  for (const auto &stream : streams)
    stream->dropWork();
  world.memory.forgetAccesses();
  for (Gpu &gpu : gpus)
    std::ranges::fill(gpu.multiprocessors, Resources());
  stuckSince.reset();
}

std::chrono::nanoseconds Machine::stuckFor() const {
  return stuckSince ? timerUpdated - *stuckSince : WallClock::duration::zero();
}

std::string Machine::describeWaits() const {
  std::ostringstream waits;
  for (const auto &stream : streams)
    stream->describeWaits(waits);
  return waits.str();
}

} // namespace commfuse::runtime::sim
