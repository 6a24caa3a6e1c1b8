//===- Channel.cpp - How a group of cpu ranks shares data -----------------===//

#include "cpu/Channel.h"

namespace commfuse::runtime::cpu {

void checkInStep(const Op &op, int64_t batch, int peer, const Op &peersOp,
                 int64_t peersBatch) {
  if (&peersOp != &op)
    fail("the ranks are out of step: this one is in ", op.describe(),
         ", and rank ", peer, " is in ", peersOp.describe());
  if (peersBatch != batch)
    fail(op.describe(), " has a batch of ", batch, " on this rank, and of ",
         peersBatch, " on rank ", peer);
}

size_t Channel::bytesFor(size_t members, size_t slotBytes) {
  return alignUp(members * sizeof(Announcement), Layout::kAlignment) +
         2 * alignUp(slotBytes, Layout::kAlignment);
}

Channel::Channel(const RankSetup &setup, Roster &roster, Membership membership,
                 std::byte *memory, size_t slotBytes)
    : group(std::move(membership)), ops(setup.program.manifest.ops),
      roster(roster), announcements(reinterpret_cast<Announcement *>(memory)),
      slots(memory + bytesFor(group.size(), 0)),
      slotBytes(alignUp(slotBytes, Layout::kAlignment)),
      epoch(setup.options.firstEpoch) {
  announcements[group.index].epoch = epoch;
}

void Channel::announce(const OpCall &call) {
  int slot = ++epoch % 2;
  announcements[group.index].op[slot] = call.op.index;
  announcements[group.index].batch[slot] = call.batch;
  announcements[group.index].epoch.store(epoch, std::memory_order_release);
}

void Channel::await(const OpCall &call) {
  const Op &op = call.op;
  int slot = epoch % 2;
  for (int member = 0; member < group.size(); ++member) {
    if (member == group.index)
      continue;
    int peer = group.members[member];
    roster.await(announcements[member].epoch, epoch, peer, op);
    checkInStep(op, call.batch, peer, ops.at(announcements[member].op[slot]),
                announcements[member].batch[slot]);
  }
}

} // namespace commfuse::runtime::cpu
