//===- Ranks.cpp - Ranks as threads or as processes -----------------------===//

#include "Ranks.h"

#include "Children.h"

#include <thread>

namespace commfuse::run {

int countGpus() {
  // A process that has started the driver cannot fork ranks.
  Mapping shared = Mapping::shareWithChildren(sizeof(int32_t));
  auto *count = reinterpret_cast<int32_t *>(shared.data());
  Children children;
  children.start("the search for GPUs",
                 [&] { check(commfuseCountGpus(count)); });
  children.wait();
  return *count;
}

void runRanks(const CommfuseRankOptions &shared, int ranks,
              const RankBody &body) {
  Rendezvous rendezvous(ranks, takesTurns(shared));
  auto runRank = [&](int rank) {
    Rendezvous::Member member(rendezvous, rank);
    CommfuseRankOptions own = shared;
    member.addTo(own);
    own.gpu = own.shareGpu ? 0 : rank;
    body(own, member);
    member.finish();
  };

  Children children;
  auto runThreads = [&] {
    // With fewer hardware queues than streams, a rank's work can get stuck
    // behind another rank's that waits for it.
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
    std::vector<std::jthread> threads;
    // A failure to start one must end the process before the others are joined.
    children.runOrExit([&] {
      for (int rank = 0; rank < ranks; ++rank)
        threads.emplace_back(
            [&, rank] { children.runOrExit([&] { runRank(rank); }); });
    });
  };
  if (usesThreads(shared))
    children.start("the process of the ranks", runThreads);
  else
    for (int rank = 0; rank < ranks; ++rank)
      children.start(concat("rank ", rank), [&] { runRank(rank); });
  children.wait();
}

} // namespace commfuse::run
