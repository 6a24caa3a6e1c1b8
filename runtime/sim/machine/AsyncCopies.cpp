//===- AsyncCopies.cpp - Copies that land as late as allowed --------------===//

#include "sim/machine/AsyncCopies.h"

#include <algorithm>

namespace commfuse::runtime::sim {

InFlightAccess::InFlightAccess(World &world, Place place, unsigned bytes,
                               Access issued, const Clock &known)
    : place(place), bytes(bytes), access(issued) {
  access.tick = kInFlight;
  world.track(place, bytes, access, known);
}

void InFlightAccess::settleAs(const World &world, Agent agent) {
  if (world.options.checkRaces && place.region)
    place.region->shadow.settle(place.offset(), bytes, access, agent,
                                world.ticker.now());
}

void Transfer::move() {
  std::byte *end =
      std::copy_n(source.place.data, source.bytes, target.place.data);
  std::fill(end, target.place.data + target.bytes, std::byte{0});
  if (target.place.region)
    target.place.region->signals.clear(target.place.offset(), target.bytes);
  moved = true;
}

size_t CopyGroups::endOfOlder(size_t pending) const {
  return groupEnds.size() > pending ? groupEnds[groupEnds.size() - pending - 1]
                                    : 0;
}

void CopyGroups::waitForReads(World &world, size_t pending) {
  for (Transfer &transfer : std::span(transfers).first(endOfOlder(pending))) {
    if (transfer.moved)
      continue;
    transfer.move();
    transfer.source.settle(world);
    world.noteProgress();
  }
}

void CopyGroups::wait(World &world, size_t pending) {
  waitForReads(world, pending);
  size_t done = endOfOlder(pending);
  for (Transfer &transfer : std::span(transfers).first(done))
    transfer.target.settle(world);
  transfers.erase(transfers.begin(), transfers.begin() + done);
  groupEnds.erase(groupEnds.begin(),
                  groupEnds.end() - std::min(pending, groupEnds.size()));
  for (size_t &end : groupEnds)
    end -= done;
}

void CopyGroups::drain(World &world) {
  if (transfers.empty())
    return;
  commit();
  wait(world, 0);
}

} // namespace commfuse::runtime::sim
