//===- Launch.cpp - Start the ranks and wait for them ---------------------===//

#include "Launch.h"

#include "Children.h"
#include "RankJob.h"
#include "Ranks.h"

namespace commfuse::run {
namespace {

constexpr int kMaxProcesses = 256;
constexpr int kMaxThreads = 64;

size_t sumPages(const std::vector<VaryingType> &types, int64_t batch) {
  constexpr size_t kPageBytes = 4096;
  Layout layout;
  for (const VaryingType &type : types)
    layout.add(alignUp(type.bytes(batch) + 1, kPageBytes));
  return layout.size();
}

/// NCCL takes one rank for each GPU of a host, and knows hosts by this name.
void poseAsHost(CommfuseRankOptions &own) {
  own.gpu = 0;
  setenv("NCCL_HOSTID", concat("commfuse-", own.rank).c_str(), /*replace=*/1);
  setenv("NCCL_NET", "Socket", /*replace=*/0);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
}

void checkJoinable(const Launcher &launcher, const Options &options,
                   const Entry &entry) {
  if (usesThreads(options.rank) || options.rank.emulatedLinkGbPerS != 0)
    fail("simulated, virtual and emulated ranks share one process; run them "
         "without ",
         launcher.name());
  if (launcher.ranks != entry.ranks)
    fail(options.file, " has ", entry.ranks, " rank(s), and ", launcher.name(),
         " has started ", launcher.ranks, " processes");
}

/// In pieces, so that no message is too large for the launcher.
void sendResultsToFirst(Worker &worker, const Job &job) {
  constexpr size_t kPieceBytes = 1 << 20;
  std::vector<std::byte> pieces(worker.rank == 0 ? worker.ranks * kPieceBytes
                                                 : 0);
  for (int call = 0; call < job.options.calls; ++call) {
    for (size_t index = 0; index < job.entry.results.size(); ++index) {
      std::span own = job.outcome.result(call, worker.rank, index);
      for (size_t start = 0; start < own.size(); start += kPieceBytes) {
        size_t bytes = std::min(kPieceBytes, own.size() - start);
        worker.gather(&own[start], pieces.data(), bytes, /*readers=*/1);
        for (int peer = 1; worker.rank == 0 && peer < worker.ranks; ++peer)
          std::memcpy(&job.outcome.result(call, peer, index)[start],
                      &pieces[peer * bytes], bytes);
        worker.barrier();
      }
    }
  }
}

/// Processes with other options would meet at different times.
void checkSameJob(Worker &worker, const Options &options) {
  using Outline = std::array<int, 5>;
  Outline own{options.calls, options.bench, options.graph,
              options.trace.empty(), options.needsResults()};
  std::vector<Outline> all(worker.ranks);
  worker.allGather(&own, all.data(), sizeof(own));
  for (int peer = 0; peer < worker.ranks; ++peer)
    if (all[peer] != all[0])
      fail("ranks 0 and ", peer, " differ in their options");
}

} // namespace

void checkFeasible(const Options &options, const Entry &entry,
                   const Inputs &inputs,
                   const std::optional<Launcher> &launcher) {
  if (launcher)
    checkJoinable(*launcher, options, entry);
  int ranks = entry.ranks;
  if ((entry.info().device == COMMFUSE_CPU) !=
      (options.rank.device == COMMFUSE_CPU))
    fail(options.file, " was compiled for ",
         entry.info().device == COMMFUSE_CPU
             ? "cpu; run it with --device cpu"
             : "cuda; run it with --device cuda or --device sim");
  // The reference has all of its ranks on this machine.
  int ranksHere = launcher && !options.check ? 1 : ranks;
  if (int most = usesThreads(options.rank) ? kMaxThreads : kMaxProcesses;
      ranksHere > most)
    fail("the program has ", ranks, " ranks, and at most ", most,
         " can be started on this device");
  for (auto [flag, rank] : {std::pair("--delay-rank", options.delayRank),
                            std::pair("--skip-rank", options.skipRank)})
    if (rank >= ranks)
      fail(flag, " is ", *rank, ", but the last rank is ", ranks - 1);

  Layout perRank;
  for (int call = 0; call < options.calls; ++call) {
    size_t results = sumPages(entry.results, inputs.batchOf(call));
    // Results are also held for this process: once, and again for the
    // reference.
    perRank.add(results * (1 + options.check));
    if (options.rank.device != COMMFUSE_CUDA || options.check)
      perRank.add(sumPages(entry.arguments, inputs.batchOf(call)) + results);
  }
  checkFitsInMemory(multiplySizes(perRank.size(), ranksHere),
                    "the tensors of all ranks and calls");
}

Outcome launch(const Options &options, const Entry &entry,
               const Inputs &inputs) {
  // A new batch can need another of cuBLASLt's kernels. Loading it then would
  // wait for a rank that spins, and keep out the work that it waits for.
  if (options.rank.shareGpu && entry.maxBatch > 1)
    setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);
  Outcome outcome(options, entry, inputs);
  Job job{options, entry, inputs, outcome};
  runRanks(options.rank, entry.ranks,
           [&](CommfuseRankOptions own, Rendezvous::Member &member) {
             if (options.virtualHosts)
               poseAsHost(own);
             runRank(job, own, member);
           });
  return outcome;
}

Outcome join(const Launcher &launcher, int gpus, const Options &options,
             const Entry &entry, const Inputs &inputs) {
  Outcome outcome(options, entry, inputs);
  Job job{options, entry, inputs, outcome};
  Children children;
  children.start(concat("rank ", launcher.rank), [&] {
    std::unique_ptr<Worker> worker = launcher.join();
    checkSameJob(*worker, options);
    CommfuseRankOptions own = options.rank;
    worker->addTo(own);
    // A scheduler may show each process only its own GPU.
    own.gpu = gpus == 1 ? 0 : launcher.localRank;
    if (options.virtualHosts)
      poseAsHost(own);
    runRank(job, own, *worker);
    if (options.needsResults())
      sendResultsToFirst(*worker, job);
    worker->leave();
  });
  children.wait();
  return outcome;
}

} // namespace commfuse::run
