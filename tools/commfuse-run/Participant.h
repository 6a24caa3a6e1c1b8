//===- Participant.h - A rank's way to meet the others ----------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_PARTICIPANT_H
#define COMMFUSE_TOOLS_RUN_PARTICIPANT_H

#include "Support.h"

namespace commfuse::run {

/// A rank that dies ends the run at once, so this is for one that hangs.
constexpr int kPatienceMinutes = 10;

class Participant {
public:
  Participant(int rank, int ranks) : rank(rank), ranks(ranks) {}
  Participant(const Participant &) = delete;
  virtual ~Participant() = default;

  virtual void allGather(const void *own, void *all, size_t bytes) = 0;
  void barrier() { allGather(nullptr, nullptr, 0); }
  /// The largest of the ranks' values.
  double maximum(double own);

  /// Makes this the bootstrap of the rank that `options` creates.
  virtual void addTo(CommfuseRankOptions &options);

  const int rank, ranks;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_PARTICIPANT_H
