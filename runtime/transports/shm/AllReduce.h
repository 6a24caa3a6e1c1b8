//===- AllReduce.h - All-reduces over shared memory -------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_SHM_ALLREDUCE_H
#define COMMFUSE_RUNTIME_TRANSPORTS_SHM_ALLREDUCE_H

#include "transports/shm/Channel.h"
#include "transports/shm/RemoteMemory.h"

namespace commfuse::runtime::cpu {

/// One call. The parts count as one tensor, which passes through the slots in
/// segments that stay in the caches. In one shot, each member reduces all of a
/// segment. In two, each reduces one slice, and then they gather the slices.
/// A large tensor in two shots skips the slots, if the members can read each
/// other's memory. All three sum in member order, so they give the same bits.
class AllReduce {
public:
  static size_t slotBytesFor(const Op &op, const schema::Collective &spec);

  /// Whether a call of `bytes` would use a RemoteMemory.
  static bool readsRemotely(const Op &op, const schema::Collective &spec,
                            size_t bytes);

  /// `remote` may be null. `sources` is space for a pointer to each member.
  AllReduce(const CollectiveCall &call, Channel &channel,
            const RemoteMemory *remote, std::span<const std::byte *> sources);

  /// Waits for nobody.
  void start();
  void finish();

private:
  /// In bytes of the whole tensor.
  struct Range {
    size_t begin, end;
  };

  Range segmentAt(size_t begin) const;
  /// What `member` reduces.
  Range sliceOf(Range segment, size_t member) const;
  std::byte *findInSlot(std::byte *slot, size_t member, size_t offset) const;
  template <typename Fn>
  void forEachPiece(Range range, Fn fn) const;
  void publish(Range segment);
  void complete(Range segment);
  void finishRemotely();

  const CollectiveCall &call;
  Channel &channel;
  /// Null if the data passes through the slots.
  const RemoteMemory *remote;
  std::span<const std::byte *> sources;
  size_t index, bytes, stride;
  bool inTwoShots;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_SHM_ALLREDUCE_H
