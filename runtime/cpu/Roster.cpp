//===- Roster.cpp - Bounded waits between cpu ranks -----------------------===//

#include "cpu/Roster.h"

#include <csignal>

namespace commfuse::runtime::cpu {
namespace {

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

void Roster::await(const std::atomic<uint32_t> &counter, uint32_t epoch,
                   int peer, const Op &op) {
  auto arrived = [&] {
    uint32_t lead = counter.load(std::memory_order_acquire) - epoch;
    return static_cast<int32_t>(lead) >= 0;
  };
  for (int spin = 0; spin < spins; ++spin) {
    if (arrived())
      return;
    relax();
  }

  entries[rank].awaited = peer + 1;
  for (Backoff backoff; !arrived(); backoff.pause()) {
    // Each check looks again: the peer may have arrived just before it went,
    // or while this process was stopped.
    if (backoff.elapsed() > timeout && !arrived())
      fail(op.describe(), " timed out after ", timeout.count(),
           " ms, waiting for ", describeChain(peer));
    if (backoff.elapsed() > Milliseconds(1) && isGone(peer) && !arrived())
      fail(op.describe(), " cannot finish without ", describeChain(peer));
  }
  entries[rank].awaited = 0;
}

void Roster::leave() { entries[rank].left = true; }

bool Roster::isGone(int peer) const {
  return entries[peer].left ||
         (kill(entries[peer].process, 0) != 0 && errno == ESRCH);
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
