//===- Ranks.h - Ranks as threads or as processes ---------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_RANKS_H
#define COMMFUSE_TOOLS_RUN_RANKS_H

#include "Rendezvous.h"

#include <functional>

namespace commfuse::run {

/// Throws if there is no GPU.
int countGpus();

inline bool usesThreads(const CommfuseRankOptions &options) {
  return options.device == COMMFUSE_SIM || options.shareGpu;
}

/// Over NCCL a call may wait for the other ranks' counts, so all must run.
inline bool takesTurns(const CommfuseRankOptions &options) {
  return options.device == COMMFUSE_SIM &&
         options.simCollectives == COMMFUSE_SIM_COPIES;
}

/// Gets the options to create its rank with, and its place among the others.
using RankBody =
    std::function<void(const CommfuseRankOptions &, Rendezvous::Member &)>;

/// Runs `body` for each rank, in child processes. Throws as soon as one fails.
void runRanks(const CommfuseRankOptions &shared, int ranks,
              const RankBody &body);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_RANKS_H
