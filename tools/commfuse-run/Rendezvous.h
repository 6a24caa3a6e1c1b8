//===- Rendezvous.h - Where the ranks of one run meet -----------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_RENDEZVOUS_H
#define COMMFUSE_TOOLS_RUN_RENDEZVOUS_H

#include "Support.h"

namespace commfuse::run {

/// An all-gather between threads or forked processes. Create it before either.
///
/// If the ranks take turns, only one runs at a time, from one meeting to the
/// next and in rank order. The simulator then sees the same sequence of calls
/// in every run, which makes a seed reproducible.
class Rendezvous {
public:
  Rendezvous(int ranks, bool takeTurns);

  class Member {
  public:
    /// Returns when it is this rank's turn.
    Member(Rendezvous &rendezvous, int rank);
    Member(const Member &) = delete;

    void allGather(const void *own, void *all, size_t bytes);
    void barrier() { allGather(nullptr, nullptr, 0); }
    /// The largest of the ranks' values.
    double maximum(double own);
    /// Lets the next rank run. No meeting may follow.
    void finish();

    /// Makes this member the bootstrap of the rank that `options` creates.
    void addTo(CommfuseRankOptions &options);

  private:
    void awaitTurn();

    Rendezvous &rendezvous;
    int rank;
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
