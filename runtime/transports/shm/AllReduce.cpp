//===- AllReduce.cpp - All-reduces over shared memory ---------------------===//

#include "transports/shm/AllReduce.h"

#include "devices/cpu/Arithmetic.h"
#include "devices/cpu/Chunk.h"

namespace commfuse::runtime::cpu {

constexpr size_t kSegmentBytes = Channel::kMostRowBytes;
/// From here on, reading every input on every member costs more than a second
/// exchange does.
constexpr size_t kTwoShotBytes = 32 << 10;

static size_t findSegmentStride(size_t bytes) {
  return std::min(kSegmentBytes, alignUp(bytes, Layout::kAlignment));
}

size_t AllReduce::slotBytesFor(const Op &op, const schema::Collective &spec) {
  return findSegmentStride(findMostChunkBytes(spec)) * op.groupSize();
}

AllReduce::AllReduce(const CollectiveCall &call, Channel &channel,
                     std::span<const std::byte *> sources)
    : call(call), channel(channel), sources(sources),
      index(channel.group.index), bytes(call.chunkBytes),
      inTwoShots(sources.size() > 1 &&
                 (call.spec.shots == 0 ? bytes >= kTwoShotBytes
                                       : call.spec.shots == 2)) {}

auto AllReduce::segmentAt(size_t begin) const -> Range {
  return {begin, std::min(begin + kSegmentBytes, bytes)};
}

auto AllReduce::sliceOf(Range segment, size_t member) const -> Range {
  size_t members = sources.size();
  size_t length = alignUp((segment.end - segment.begin + members - 1) / members,
                          Layout::kAlignment);
  size_t begin = std::min(segment.begin + member * length, segment.end);
  return {begin, std::min(begin + length, segment.end)};
}

std::byte *AllReduce::findInSlot(std::byte *slot, size_t shift, size_t member,
                                 size_t offset) const {
  size_t place = member + shift;
  return slot +
         (place < sources.size() ? place : place - sources.size()) *
             findSegmentStride(bytes) +
         offset % kSegmentBytes;
}

std::byte *AllReduce::findInRow(size_t member, size_t offset) const {
  return channel.rowOf(member) + offset % kSegmentBytes;
}

template <typename Fn>
void AllReduce::forOthersSlices(Range segment, Fn fn) const {
  Range own = sliceOf(segment, index);
  forEachPart(call, segment.begin, own.begin, fn);
  forEachPart(call, own.end, segment.end, fn);
}

void AllReduce::publish(Range segment) {
  auto copy = [&](size_t offset, size_t length, std::byte *input, std::byte *) {
    std::memcpy(inTwoShots ? findInRow(index, offset)
                           : findInSlot(channel.nextSlot(), channel.nextShift(),
                                        index, offset),
                input, length);
  };
  if (inTwoShots)
    forOthersSlices(segment, copy);
  else
    forEachPart(call, segment.begin, segment.end, copy);
  channel.announce(call);
}

void AllReduce::completeOneShot(Range segment) {
  const schema::Collective &spec = call.spec;
  size_t shift = channel.shift();
  channel.await(call);
  forEachPart(
      call, segment.begin, segment.end,
      [&](size_t offset, size_t length, std::byte *input, std::byte *result) {
        for (size_t member = 0; member < sources.size(); ++member)
          sources[member] = member == index ? input
                                            : findInSlot(channel.slot(), shift,
                                                         member, offset);
        reduce(spec.type, spec.reduction, sources, result,
               length / sizeOf(spec.type));
      });
}

void AllReduce::completeTwoShots(Range segment, const ResultWriter &writer) {
  // It stays in the first-level cache until it has been copied.
  constexpr size_t kBlockBytes = 16 << 10;
  const schema::Collective &spec = call.spec;
  size_t members = sources.size(), next = (index + 1) % members;
  auto reduceBlock = [&](size_t offset, size_t length, std::byte *input,
                         std::byte *result) {
    for (size_t member = 0; member < members; ++member)
      sources[member] = member == index ? input : findInRow(member, offset);
    std::byte *sum = findInRow(next, offset);
    reduce(spec.type, spec.reduction, sources, sum, length / sizeOf(spec.type));
    for (size_t member = 0; member < members; ++member)
      if (member != index && member != next)
        std::memcpy(findInRow(member, offset), sum, length);
    writer.copy(result, sum, length);
  };
  Range own = sliceOf(segment, index);
  channel.await(call);
  for (size_t begin = own.begin; begin < own.end; begin += kBlockBytes)
    forEachPart(call, begin, std::min(begin + kBlockBytes, own.end),
                reduceBlock);
  channel.exchange(call);
  forOthersSlices(segment, [&](size_t offset, size_t length, std::byte *,
                               std::byte *result) {
    writer.copy(result, findInRow(index, offset), length);
  });
}

void AllReduce::finish() {
  std::optional<ResultWriter> writer;
  if (inTwoShots)
    writer.emplace(2 * bytes * sources.size());
  for (size_t begin = 0; begin == 0 || begin < bytes; begin += kSegmentBytes) {
    if (begin != 0)
      publish(segmentAt(begin));
    if (writer)
      completeTwoShots(segmentAt(begin), *writer);
    else
      completeOneShot(segmentAt(begin));
  }
}

} // namespace commfuse::runtime::cpu
