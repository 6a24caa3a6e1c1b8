//===- AllReduce.cpp - All-reduces over shared memory ---------------------===//

#include "transports/shm/AllReduce.h"

#include "devices/cpu/Arithmetic.h"
#include "devices/cpu/Chunk.h"

namespace commfuse::runtime::cpu {
namespace {

constexpr size_t kSegmentBytes = 256 << 10;
/// From here on, reading every input on every member costs more than a second
/// exchange does.
constexpr size_t kTwoShotBytes = 32 << 10;
/// From here on, a saved copy is worth the system calls.
constexpr size_t kRemoteBytes = 2 << 20;

size_t segmentStride(const schema::Collective &spec) {
  return std::min(kSegmentBytes,
                  alignUp(findMostChunkBytes(spec), Layout::kAlignment));
}

bool takesTwoShots(const Op &op, const schema::Collective &spec, size_t bytes) {
  if (spec.shots == 0)
    return bytes >= (op.groupSize() > 2 ? kTwoShotBytes : kRemoteBytes);
  return spec.shots == 2;
}

} // namespace

size_t AllReduce::slotBytesFor(const Op &op, const schema::Collective &spec) {
  return segmentStride(spec) * op.groupSize();
}

bool AllReduce::readsRemotely(const Op &op, const schema::Collective &spec,
                              size_t bytes) {
  return spec.parts.size() == 1 && bytes >= kRemoteBytes &&
         takesTwoShots(op, spec, bytes);
}

AllReduce::AllReduce(const CollectiveCall &call, Channel &channel,
                     const RemoteMemory *remote,
                     std::span<const std::byte *> sources)
    : call(call), channel(channel),
      remote(readsRemotely(call.op, call.spec, call.chunkBytes) ? remote
                                                                : nullptr),
      sources(sources), index(channel.group.index), bytes(call.chunkBytes),
      stride(segmentStride(call.spec)),
      inTwoShots(takesTwoShots(call.op, call.spec, bytes)) {}

auto AllReduce::segmentAt(size_t begin) const -> Range {
  return {begin, std::min(begin + kSegmentBytes, bytes)};
}

auto AllReduce::sliceOf(Range segment, size_t member) const -> Range {
  if (!inTwoShots)
    return segment;
  size_t members = sources.size();
  size_t length = alignUp((segment.end - segment.begin + members - 1) / members,
                          Layout::kAlignment);
  size_t begin = std::min(segment.begin + member * length, segment.end);
  return {begin, std::min(begin + length, segment.end)};
}

std::byte *AllReduce::findInSlot(std::byte *slot, size_t member,
                                 size_t offset) const {
  return slot + member * stride + offset % kSegmentBytes;
}

template <typename Fn>
void AllReduce::forEachPiece(Range range, Fn fn) const {
  forEachPart(call, range.begin, range.end, fn);
}

void AllReduce::publish(Range segment) {
  auto copy = [&](size_t offset, size_t length, std::byte *input, std::byte *) {
    std::memcpy(findInSlot(channel.nextSlot(), index, offset), input, length);
  };
  // No other member reads this one's slice.
  Range kept =
      inTwoShots ? sliceOf(segment, index) : Range{segment.end, segment.end};
  forEachPiece({segment.begin, kept.begin}, copy);
  forEachPiece({kept.end, segment.end}, copy);
  channel.announce(call);
}

void AllReduce::complete(Range segment) {
  const schema::Collective &spec = call.spec;
  channel.await(call);
  forEachPiece(sliceOf(segment, index), [&](size_t offset, size_t length,
                                            std::byte *input,
                                            std::byte *result) {
    for (size_t member = 0; member < sources.size(); ++member)
      sources[member] =
          member == index ? input : findInSlot(channel.slot(), member, offset);
    reduce(spec.type, spec.reduction, sources, result,
           length / sizeOf(spec.type));
    if (inTwoShots)
      std::memcpy(findInSlot(channel.nextSlot(), index, offset), result,
                  length);
  });
  if (!inTwoShots)
    return;
  channel.exchange(call);
  for (size_t member = 0; member < sources.size(); ++member)
    if (member != index)
      forEachPiece(sliceOf(segment, member), [&](size_t offset, size_t length,
                                                 std::byte *,
                                                 std::byte *result) {
        std::memcpy(result, findInSlot(channel.slot(), member, offset), length);
      });
}

void AllReduce::start() {
  if (!remote)
    return publish(segmentAt(0));
  Address input = call.input();
  std::memcpy(findInSlot(channel.nextSlot(), index, 0), &input, sizeof(input));
  channel.announce(call);
}

void AllReduce::finishRemotely() {
  const schema::Collective &spec = call.spec;
  size_t members = sources.size();
  // In each of the two shots, a member announces where its tensor is.
  auto read = [&](size_t member, size_t offset, std::byte *to, size_t length) {
    Address tensor;
    std::memcpy(&tensor, findInSlot(channel.slot(), member, 0), sizeof(tensor));
    remote->read(channel.group.members[member], tensor + offset, to, length);
  };

  channel.await(call);
  // Until the next exchange, nobody else reads this member's part of that slot.
  std::byte *space = findInSlot(channel.nextSlot(), index, 0),
            *result = toPointer(call.result());
  size_t block =
      kSegmentBytes / (members - 1) / sizeof(double) * sizeof(double);
  Range slice = sliceOf({0, bytes}, index);
  for (size_t offset = slice.begin; offset < slice.end; offset += block) {
    size_t length = std::min(block, slice.end - offset);
    sources[index] = toPointer(call.input() + offset);
    for (size_t step = 1; step < members; ++step) {
      size_t member = (index + step) % members;
      sources[member] = space + (step - 1) * block;
      read(member, offset, space + (step - 1) * block, length);
    }
    reduce(spec.type, spec.reduction, sources, result + offset,
           length / sizeOf(spec.type));
  }

  std::memcpy(space, &result, sizeof(result));
  channel.exchange(call);
  for (size_t step = 1; step < members; ++step) {
    size_t member = (index + step) % members;
    Range other = sliceOf({0, bytes}, member);
    read(member, other.begin, result + other.begin, other.end - other.begin);
  }
  // The caller may change its result as soon as this returns.
  channel.exchange(call);
}

void AllReduce::finish() {
  if (remote)
    return finishRemotely();
  complete(segmentAt(0));
  for (size_t begin = kSegmentBytes; begin < bytes; begin += kSegmentBytes) {
    publish(segmentAt(begin));
    complete(segmentAt(begin));
  }
}

} // namespace commfuse::runtime::cpu
