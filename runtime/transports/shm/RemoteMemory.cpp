//===- RemoteMemory.cpp - Read the other ranks' own memory ----------------===//

#include "transports/shm/RemoteMemory.h"

#include "core/Posix.h"

#include <algorithm>
#include <sys/uio.h>

namespace commfuse::runtime::cpu {

std::optional<RemoteMemory> RemoteMemory::connect(Bootstrap &bootstrap,
                                                  const Hosts &hosts) {
  struct Offer {
    pid_t process;
    int rank;
    /// Of this struct.
    Address address;

    bool operator==(const Offer &) const = default;
  } own{getpid(), bootstrap.rank};
  own.address = toAddress(&own);

  RemoteMemory memory;
  int failures = 0;
  for (const Offer &offer : bootstrap.allGather(own)) {
    memory.processes.push_back(offer.process);
    if (!hosts.areTogether(offer.rank, own.rank))
      continue;
    Offer seen{};
    failures +=
        !memory.tryRead(offer.rank, offer.address, &seen, sizeof(seen)) ||
        seen != offer;
  }
  if (std::ranges::max(bootstrap.allGather(failures)) != 0)
    return std::nullopt;
  return memory;
}

bool RemoteMemory::tryRead(int rank, Address from, void *to,
                           size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    iovec local{static_cast<char *>(to) + done, bytes - done},
        remote{toPointer(from + done), bytes - done};
    ssize_t copied =
        process_vm_readv(processes[rank], &local, 1, &remote, 1, 0);
    if (copied <= 0)
      return false;
    done += copied;
  }
  return true;
}

void RemoteMemory::read(int rank, Address from, void *to, size_t bytes) const {
  if (!tryRead(rank, from, to, bytes))
    failWithErrno("cannot read a tensor of rank ", rank);
}

} // namespace commfuse::runtime::cpu
