//===- Workspace.cpp - The memory that cpu programs share -----------------===//

#include "devices/cpu/Workspace.h"

#include "core/SharedMemory.h"
#include "devices/cpu/HostBuffer.h"

namespace commfuse::runtime::cpu {

void Workspace::Needs::include(const Needs &other) {
  for (const auto &[groups, bytes] : other.slotBytes)
    slotBytes[groups] = std::max(slotBytes[groups], bytes);
  scratchBytes = std::max(scratchBytes, other.scratchBytes);
  stagingBytes = std::max(stagingBytes, other.stagingBytes);
}

Lease Workspace::reserve(const Needs &needs) {
  Lease lease = tenants.add(needs);
  if (Needs all = tenants.combine(); !memory || memory->fits != all)
    rebuild(all);
  return lease;
}

void Workspace::rebuild(const Needs &needs) {
  const Hosts &hosts = setup.hosts;
  int rank = setup.bootstrap.rank;
  Layout layout;
  std::map<Groups, size_t> offsets;
  for (const auto &[groups, bytes] : needs.slotBytes) {
    for (const Group &group : groups) {
      if (!hosts.areTogether(group.front(), rank) ||
          hosts.findDistantMember(group))
        continue;
      size_t offset = layout.add(Channel::bytesFor(group.size(), bytes));
      if (std::ranges::count(group, rank))
        offsets[groups] = offset;
    }
  }
  Layout own;
  own.add(needs.scratchBytes);
  own.add(needs.stagingBytes);
  checkFitsInMemory(layout.size() + hosts.neighbours().size() * own.size(),
                    "the ranks' working buffers");
  Mapping scratch = allocateHostBuffer(own.size());
  // Its last barrier leaves all ranks with the new memory, or all with the old.
  Mapping shared = mapSharedMemory(setup.bootstrap, hosts, layout.size());
  memory = {needs, std::move(scratch), std::move(shared)};
  for (const auto &[groups, offset] : offsets)
    slots[groups] = {{groups, rank},
                     memory->shared.data() + offset,
                     needs.slotBytes.at(groups),
                     static_cast<uint32_t>(setup.options.firstEpoch)};
}

} // namespace commfuse::runtime::cpu
