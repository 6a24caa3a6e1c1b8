//===- Roster.cpp - Bounded waits between cpu ranks -----------------------===//

#include "transports/shm/Roster.h"

#include "core/Interruption.h"

#include <csignal>
#include <fstream>

namespace commfuse::runtime::cpu {
namespace {

constexpr int kEpochBits = 32;

/// A process that its parent has yet to reap still takes signals.
bool hasEnded(pid_t process) {
  if (kill(process, 0) != 0)
    return errno == ESRCH;
  std::ifstream status(concat("/proc/", process, "/status"));
  bool isZombie = false;
  for (std::string line; std::getline(status, line);) {
    isZombie |= line.starts_with("State:\tZ");
    // The first thread may end before the others.
    if (line.starts_with("Threads:"))
      return isZombie && std::stoi(line.substr(line.find(':') + 1)) <= 1;
  }
  return false;
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

} // namespace

Roster::Roster(const ContextSetup &setup, Entry *entries, bool hasOwnCore)
    : entries(entries), rank(setup.bootstrap.rank), ranks(setup.bootstrap.size),
      timeout(setup.timeout()),
      // Spinning on a shared core only keeps the awaited rank from running.
      spins(hasOwnCore ? 1000 : 1) {
  entries[rank].process = getpid();
}

void Roster::arrive(Counter &counter, uint32_t epoch, const Op &op) const {
  auto refuse = [&](uint64_t quitter) {
    fail(op.describe(), " comes too late: rank ", quitter - 1,
         " has given up waiting for this one");
  };
  if (int quitter = entries[rank].givenUpBy.load(std::memory_order_relaxed))
    refuse(quitter);
  // Reading a counter that peers poll would add a tenth to a small op's time.
  bool isVote = op.exchange && op.exchange->parts.empty();
  if (!isVote)
    return counter.store(epoch, std::memory_order_release);
  if (uint64_t previous = epoch - 1;
      !counter.compare_exchange_strong(previous, epoch))
    refuse(previous >> kEpochBits);
}

void Roster::await(Counter &counter, uint32_t epoch, int peer, const Op &op) {
  uint64_t seen = 0;
  auto arrived = [&] {
    seen = counter.load(std::memory_order_acquire);
    return static_cast<int32_t>(static_cast<uint32_t>(seen) - epoch) >= 0;
  };
  for (int spin = 0; spin < spins; ++spin) {
    if (arrived())
      return;
    relax();
  }

  auto giveUp = [&] {
    uint64_t mark = static_cast<uint64_t>(rank + 1) << kEpochBits;
    if (seen >> kEpochBits == 0 &&
        !counter.compare_exchange_strong(seen, seen | mark))
      return false;
    entries[peer].givenUpBy = rank + 1;
    return true;
  };
  entries[rank].awaited = peer + 1;
  for (Backoff backoff; !arrived(); backoff.pause()) {
    if (backoff.elapsed() > timeout && giveUp())
      fail(op.describe(), " timed out after ", timeout.count(),
           " ms, waiting for ", describeChain(peer));
    if (backoff.elapsed() > Milliseconds(1) && isGone(peer) && giveUp())
      fail(op.describe(), " cannot finish without ", describeChain(peer));
    if (Interruption::isRequested() && giveUp())
      Interruption::check();
  }
  entries[rank].awaited = 0;
}

void Roster::leave() { entries[rank].left = true; }

bool Roster::isGone(int peer) const {
  return entries[peer].left || hasEnded(entries[peer].process);
}

std::string Roster::describeChain(int peer) const {
  std::string text = concat("rank ", peer);
  std::vector<bool> named(ranks);
  while (true) {
    named[peer] = true;
    int next = entries[peer].awaited - 1;
    if (next < 0)
      return isGone(peer) ? text + ", which has ended" : text;
    text += concat(", which ", isGone(peer) ? "gave up waiting" : "waits",
                   " for rank ", next);
    if (named[next] || next == rank)
      return text;
    peer = next;
  }
}

} // namespace commfuse::runtime::cpu
