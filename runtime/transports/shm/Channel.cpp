//===- Channel.cpp - How a group of cpu ranks shares data -----------------===//

#include "transports/shm/Channel.h"

namespace commfuse::runtime::cpu {

void checkInStep(const RankSetup &setup, const Op &op, int64_t batch, int peer,
                 uint64_t peersOp, int64_t peersBatch) {
  if (peersOp != setup.idOf(op))
    fail("the ranks are out of step: this one is in ", op.describe(),
         ", and rank ", peer, " is in ", setup.directory.describeOp(peersOp));
  if (peersBatch != batch)
    fail(op.describe(), " has a batch of ", batch, " on this rank, and of ",
         peersBatch, " on rank ", peer);
}

static size_t rowBytesFor(size_t members, size_t slotBytes) {
  return std::min(Channel::kMostRowBytes,
                  alignUp(slotBytes / members, Layout::kAlignment));
}

size_t Channel::bytesFor(size_t members, size_t slotBytes) {
  return alignUp(members * sizeof(Announcement), Layout::kAlignment) +
         2 * alignUp(slotBytes, Layout::kAlignment) +
         members * rowBytesFor(members, slotBytes);
}

Channel::Slots::Slots(const Membership &group, std::byte *memory,
                      size_t slotBytes, uint32_t epoch)
    : announcements(reinterpret_cast<Announcement *>(memory)),
      start(memory + bytesFor(group.size(), 0)),
      bytes(alignUp(slotBytes, Layout::kAlignment)),
      rowBytes(rowBytesFor(group.size(), slotBytes)), epoch(epoch) {
  announcements[group.index].epoch = epoch;
}

void Channel::announce(const OpCall &call) {
  int slot = ++slots.epoch % 2;
  Announcement &own = slots.announcements[group.index];
  own.op[slot] = setup.idOf(call.op);
  own.batch[slot] = call.batch;
  roster.arrive(own.epoch, slots.epoch, call.op);
}

void Channel::await(const OpCall &call) {
  int slot = slots.epoch % 2;
  for (int member = 0; member < group.size(); ++member) {
    if (member == group.index)
      continue;
    int peer = group.members[member];
    Announcement &other = slots.announcements[member];
    roster.await(other.epoch, slots.epoch, peer, call.op);
    checkInStep(setup, call.op, call.batch, peer, other.op[slot],
                other.batch[slot]);
  }
}

} // namespace commfuse::runtime::cpu
