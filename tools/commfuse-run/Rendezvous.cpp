//===- Rendezvous.cpp - Where the ranks of one run meet -------------------===//

#include "Rendezvous.h"

#include <algorithm>
#include <pthread.h>

namespace commfuse::run {
namespace {

constexpr size_t kSlotBytes = 1024;

} // namespace

/// Followed by two slots for each rank, which meetings use in turn.
struct Rendezvous::Shared {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  uint64_t arrivals;
};

Rendezvous::Rendezvous(int ranks, bool takeTurns)
    : ranks(ranks), takeTurns(takeTurns),
      memory(
          Mapping::shareWithChildren(sizeof(Shared) + 2 * kSlotBytes * ranks)) {
  pthread_mutexattr_t forMutex;
  pthread_mutexattr_init(&forMutex);
  pthread_mutexattr_setpshared(&forMutex, PTHREAD_PROCESS_SHARED);
  pthread_mutex_init(&shared().mutex, &forMutex);
  pthread_condattr_t forCondition;
  pthread_condattr_init(&forCondition);
  pthread_condattr_setpshared(&forCondition, PTHREAD_PROCESS_SHARED);
  pthread_cond_init(&shared().changed, &forCondition);
}

Rendezvous::Shared &Rendezvous::shared() const {
  return *reinterpret_cast<Shared *>(memory.data());
}

std::byte *Rendezvous::slot(uint64_t meeting, int rank) const {
  return memory.data() + sizeof(Shared) +
         (meeting % 2 * ranks + rank) * kSlotBytes;
}

Rendezvous::Member::Member(Rendezvous &rendezvous, int rank)
    : Participant(rank, rendezvous.ranks), rendezvous(rendezvous) {
  awaitTurn();
}

void Rendezvous::Member::awaitTurn() {
  Shared &shared = rendezvous.shared();
  uint64_t needed =
      meetings * rendezvous.ranks + (rendezvous.takeTurns ? rank : 0);
  timespec deadline;
  clock_gettime(CLOCK_MONOTONIC, &deadline);
  deadline.tv_sec += kPatienceMinutes * 60;
  int status = 0;
  pthread_mutex_lock(&shared.mutex);
  // A turn lasts as long as a simulation does, and its waits are bounded.
  while (shared.arrivals < needed && status == 0)
    status = rendezvous.takeTurns
                 ? pthread_cond_wait(&shared.changed, &shared.mutex)
                 : pthread_cond_clockwait(&shared.changed, &shared.mutex,
                                          CLOCK_MONOTONIC, &deadline);
  pthread_mutex_unlock(&shared.mutex);
  if (status != 0)
    fail("a rank has not responded for ", kPatienceMinutes, " minutes");
}

void Rendezvous::Member::finish() {
  Shared &shared = rendezvous.shared();
  pthread_mutex_lock(&shared.mutex);
  if (++shared.arrivals % rendezvous.ranks == 0 || rendezvous.takeTurns)
    pthread_cond_broadcast(&shared.changed);
  pthread_mutex_unlock(&shared.mutex);
}

void Rendezvous::Member::allGather(const void *own, void *all, size_t bytes) {
  size_t start = 0;
  do {
    size_t length = std::min(kSlotBytes, bytes - start);
    uint64_t meeting = meetings++;
    std::copy_n(static_cast<const std::byte *>(own) + start, length,
                rendezvous.slot(meeting, rank));
    finish();
    awaitTurn();
    for (int peer = 0; peer < rendezvous.ranks; ++peer)
      std::copy_n(rendezvous.slot(meeting, peer), length,
                  static_cast<std::byte *>(all) + peer * bytes + start);
    start += length;
  } while (start < bytes);
}

} // namespace commfuse::run
