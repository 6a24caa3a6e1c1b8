//===- Rendezvous.h - Where the ranks of one run meet -----------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_RENDEZVOUS_H
#define COMMFUSE_TOOLS_RUN_RENDEZVOUS_H

#include "Participant.h"

namespace commfuse::run {

/// An all-gather between threads or forked processes. Create it before either.
///
/// If the ranks take turns, only one runs at a time, from one meeting to the
/// next and in rank order. The simulator then sees the same sequence of calls
/// in every run, which makes a seed reproducible.
class Rendezvous {
public:
  Rendezvous(int ranks, bool takeTurns);

  class Member final : public Participant {
  public:
    /// Returns when it is this rank's turn.
    Member(Rendezvous &rendezvous, int rank);

    void allGather(const void *own, void *all, size_t bytes) override;
    /// Lets the next rank run. No meeting may follow.
    void finish();

  private:
    void awaitTurn();

    Rendezvous &rendezvous;
    uint64_t meetings = 0;
  };

private:
  struct Shared;
  Shared &shared() const;
  std::byte *slot(uint64_t meeting, int rank) const;

  int ranks;
  bool takeTurns;
  Mapping memory;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_RENDEZVOUS_H
