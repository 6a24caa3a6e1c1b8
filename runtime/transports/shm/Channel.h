//===- Channel.h - How a group of cpu ranks shares data ---------*- C++ -*-===//
//
// A group has two slots, which its epochs use in turn. In an epoch each member
// writes its part of the slot, announces that, waits for all the others, and
// reads. No member can be two epochs ahead of another, since it would have had
// to pass a wait for it. So nobody still reads a slot when its next use begins.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_SHM_CHANNEL_H
#define COMMFUSE_RUNTIME_TRANSPORTS_SHM_CHANNEL_H

#include "transports/shm/Roster.h"

namespace commfuse::runtime::cpu {

/// Throws unless `peer` is in the same op as this rank, with the same batch.
void checkInStep(const RankSetup &setup, const Op &op, int64_t batch, int peer,
                 uint64_t peersOp, int64_t peersBatch);

/// One program's use of a group's slots.
class Channel {
  /// Two cache lines, which the hardware prefetches as a pair.
  struct alignas(128) Announcement {
    Roster::Counter epoch;
    /// The number of the op that wrote each slot, and its batch.
    int op[2], batch[2];
  };

public:
  /// What all programs of a context share.
  struct Slots {
    Slots() = default;
    Slots(const Membership &group, std::byte *memory, size_t slotBytes,
          uint32_t epoch);

    Announcement *announcements = nullptr;
    std::byte *start = nullptr;
    size_t bytes = 0, rowBytes = 0;
    uint32_t epoch = 0;
  };

  /// The shared memory that one group needs.
  static size_t bytesFor(size_t members, size_t slotBytes);

  Channel(const RankSetup &setup, Roster &roster, Membership group,
          Slots &slots)
      : group(std::move(group)), setup(setup), roster(roster), slots(slots) {}

  /// The slot of the coming epoch.
  std::byte *nextSlot() const {
    return slots.start + (slots.epoch + 1) % 2 * slots.bytes;
  }

  /// The slot of the epoch that was announced last.
  std::byte *slot() const {
    return slots.start + slots.epoch % 2 * slots.bytes;
  }

  uint32_t epoch() const { return slots.epoch; }

  /// By how many places an op may rotate the members' parts of those two slots.
  /// A member then writes cache lines that it was the last to read, which
  /// between two cores saves half of their transfers.
  size_t nextShift() const { return (slots.epoch + 1) / 2 % group.size(); }
  size_t shift() const { return slots.epoch / 2 % group.size(); }

  /// Memory besides the slots, which `member` is always the first to write in
  /// an op and the last to read. So it need not alternate. It has as much as a
  /// part of a slot, but at most this.
  static constexpr size_t kMostRowBytes = 512 << 10;
  std::byte *rowOf(size_t member) const {
    return slots.start + 2 * slots.bytes + member * slots.rowBytes;
  }

  /// Announces this member's writes to `nextSlot`, which becomes `slot`.
  void announce(const OpCall &call);
  /// Waits for the others' announcements. `slot` may then be read until the
  /// next `announce`.
  void await(const OpCall &call);

  void exchange(const OpCall &call) {
    announce(call);
    await(call);
  }

  const Membership group;

private:
  RankSetup setup;
  Roster &roster;
  Slots &slots;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_SHM_CHANNEL_H
