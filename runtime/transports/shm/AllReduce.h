//===- AllReduce.h - All-reduces over shared memory -------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_SHM_ALLREDUCE_H
#define COMMFUSE_RUNTIME_TRANSPORTS_SHM_ALLREDUCE_H

#include "devices/cpu/ResultWriter.h"
#include "transports/shm/Channel.h"

namespace commfuse::runtime::cpu {

/// One call. The parts count as one tensor, which passes through shared memory
/// in segments that stay in the caches. In one shot, each member reduces all of
/// a segment. In two, each reduces one slice, and writes it back over the lines
/// that it has just read, which costs no further transfer of their ownership.
/// Both sum in member order, so they give the same bits.
class AllReduce {
public:
  static size_t slotBytesFor(const Op &op, const schema::Collective &spec);

  /// `sources` is space for a pointer to each member.
  AllReduce(const CollectiveCall &call, Channel &channel,
            std::span<const std::byte *> sources);

  /// Waits for nobody.
  void start() { publish(segmentAt(0)); }
  void finish();

private:
  /// In bytes of the whole tensor.
  struct Range {
    size_t begin, end;
  };

  Range segmentAt(size_t begin) const;
  /// What `member` reduces.
  Range sliceOf(Range segment, size_t member) const;
  /// Where `member` has that byte, in one shot.
  std::byte *findInSlot(std::byte *slot, size_t shift, size_t member,
                        size_t offset) const;
  /// The same in two.
  std::byte *findInRow(size_t member, size_t offset) const;
  /// Calls `fn` for all pieces of the segment but this member's slice.
  template <typename Fn>
  void forOthersSlices(Range segment, Fn fn) const;
  void publish(Range segment);
  void completeOneShot(Range segment);
  void completeTwoShots(Range segment, const ResultWriter &writer);

  const CollectiveCall &call;
  Channel &channel;
  std::span<const std::byte *> sources;
  size_t index, bytes;
  bool inTwoShots;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_SHM_ALLREDUCE_H
