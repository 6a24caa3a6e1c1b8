//===- Operations.cpp - Copies, events and host tasks on a stream ---------===//

#include "sim/machine/Operations.h"

#include "core/Error.h"

namespace commfuse::runtime::sim {

StreamMemory::StreamMemory(Stream &stream, const std::string &name,
                           bool wordsAreStrong)
    : stream(stream),
      counters(stream.world.countersOf(name, stream.gpu.ordinal)),
      origin(stream.world.intern({name})), wordsAreStrong(wordsAreStrong) {
  ++counters.launches;
}

std::span<const std::byte> StreamMemory::read(cu::DevicePtr address,
                                              size_t bytes) {
  return touch(address, bytes, Effect::Read);
}

std::span<std::byte> StreamMemory::write(cu::DevicePtr address, size_t bytes) {
  return touch(address, bytes, Effect::Write);
}

std::span<std::byte> StreamMemory::touch(uint64_t address, size_t bytes,
                                         Effect effect) {
  if (!bytes)
    return {};
  World &world = stream.world;
  bool strong =
      wordsAreStrong && (bytes == 4 || bytes == 8) && address % bytes == 0;
  Access access{.agent = stream.agent,
                .tick = world.ticker.now(),
                .origin = origin,
                .gpu = uint8_t(stream.gpu.ordinal),
                .effect = effect,
                .scope = strong ? Scope::System : Scope::Weak};
  Place place = world.memory.find(address, bytes);
  Region *region = place.region;
  if (!region)
    fail("out-of-bounds access of ", bytes,
         " bytes: ", world.memory.explain(address), "\n  by ",
         world.identify(access));
  world.track(place, bytes, access, acrossAllProxies(stream.known));
  stream.known.add(stream.agent, world.ticker.advance());
  counters.countTransfer(place, bytes, effect);
  if (effect == Effect::Write)
    region->signals.clear(place.offset(), bytes);
  if (effect == Effect::Write && strong) {
    ClockPerScope released;
    released.fill(stream.known);
    region->signals.publish(place.offset(), access, released);
  }
  return {place.data, bytes};
}

void CopyOperation::describeWaits(const Stream &stream,
                                  std::ostream &out) const {
  out << name << ", rank " << stream.gpu.ordinal
      << " runs as a kernel, and waits for room on a multiprocessor\n";
}

Step CopyOperation::step(Stream &stream) {
  constexpr Resources kBlock{1, 4, 4096, kReservedSharedBytes};
  if (isKernel && std::ranges::none_of(stream.gpu.multiprocessors,
                                       [&](const Resources &free) {
                                         return free.capacityFor(kBlock) != 0;
                                       }))
    return Step::Blocked;
  StreamMemory memory(stream, name, /*wordsAreStrong=*/true);
  copy(memory);
  finishedAt = stream.known;
  done = true;
  return Step::Ran;
}

Step RecordOperation::step(Stream &stream) {
  recorded = stream.known;
  time = std::chrono::steady_clock::now();
  done = true;
  return Step::Ran;
}

Step WaitOperation::step(Stream &stream) {
  done = record->done;
  stream.known.join(record->recorded);
  return done ? Step::Ran : Step::Blocked;
}

void WaitOperation::describeWaits(const Stream &stream,
                                  std::ostream &out) const {
  out << "a stream of rank " << stream.gpu.ordinal << " waits for an event\n";
}

Step TaskOperation::step(Stream &stream) {
  if (!arrived) {
    arrived = true;
    ++progress->arrived;
    progress->known.join(stream.known);
  }
  if (!progress->finished && progress->arrived < progress->task->parts)
    return Step::Blocked;
  stream.known.join(progress->known);
  if (!progress->finished) {
    StreamMemory memory(stream, progress->task->name, /*wordsAreStrong=*/false);
    progress->task->run(memory);
    progress->known = stream.known;
    progress->finished = true;
  }
  done = true;
  return Step::Ran;
}

void TaskOperation::describeWaits(const Stream &stream,
                                  std::ostream &out) const {
  out << progress->task->name << ", rank " << stream.gpu.ordinal
      << " waits: " << progress->arrived << " of " << progress->task->parts
      << " parts have arrived, and " << progress->enqueued << " are enqueued\n";
}

} // namespace commfuse::runtime::sim
