//===- Launch.cpp - Start the ranks and wait for them ---------------------===//

#include "Launch.h"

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

} // namespace

void checkLauncher() {
  for (const char *name :
       {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "LOCAL_WORLD_SIZE"})
    if (const char *size = std::getenv(name); size && std::atoi(size) > 1)
      fail("commfuse-run starts all ranks itself and cannot join those of "
           "mpirun or torchrun, but ",
           name, " is ", size);
}

void checkFeasible(const Options &options, const Entry &entry,
                   const Inputs &inputs) {
  int ranks = entry.ranks;
  if ((entry.info().device == COMMFUSE_CPU) !=
      (options.rank.device == COMMFUSE_CPU))
    fail(options.file, " was compiled for ",
         entry.info().device == COMMFUSE_CPU
             ? "cpu; run it with --device cpu"
             : "cuda; run it with --device cuda or --device sim");
  if (int most = usesThreads(options.rank) ? kMaxThreads : kMaxProcesses;
      ranks > most)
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
  checkFitsInMemory(multiplySizes(perRank.size(), ranks),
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

} // namespace commfuse::run
