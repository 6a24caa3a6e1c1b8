//===- RankJob.h - What one rank does in a run ------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_RANKJOB_H
#define COMMFUSE_TOOLS_RUN_RANKJOB_H

#include "Inputs.h"
#include "Outcome.h"
#include "Participant.h"

namespace commfuse::run {

struct Job {
  const Options &options;
  const Entry &entry;
  const Inputs &inputs;
  Outcome &outcome;
};

/// If it throws, the caller must end the other ranks.
void runRank(const Job &job, const CommfuseRankOptions &own,
             Participant &member);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_RANKJOB_H
