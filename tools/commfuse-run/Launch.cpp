//===- Launch.cpp - Start the ranks and wait for them ---------------------===//

#include "Launch.h"

#include "Children.h"
#include "RankJob.h"

#include <thread>

namespace commfuse::run {
namespace {

constexpr int kMaxProcesses = 256;
constexpr int kMaxThreads = 64;

bool usesThreads(const Options &options) {
  return options.rank.device == COMMFUSE_SIM || options.rank.shareGpu;
}

size_t sumPages(const std::vector<VaryingType> &types, int64_t batch) {
  constexpr size_t kPageBytes = 4096;
  Layout layout;
  for (const VaryingType &type : types)
    layout.add(alignUp(type.bytes(batch) + 1, kPageBytes));
  return layout.size();
}

void runThreads(const Job &job, Children &children) {
  // With fewer hardware queues than streams, a rank's work can get stuck behind
  // another rank's that waits for it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  // A new batch can need another of cuBLASLt's kernels. Loading it then would
  // wait for a rank that spins, and keep out the work that it waits for.
  if (job.entry.maxBatch > 1)
    setenv("CUDA_MODULE_LOADING", "EAGER", /*replace=*/0);
  std::vector<std::thread> threads;
  // A failure to start one must end the process before `threads` is destroyed.
  children.runOrExit([&] {
    for (int rank = 0; rank < job.entry.ranks; ++rank)
      threads.emplace_back(
          [&, rank] { children.runOrExit([&] { runRank(job, rank); }); });
  });
  for (std::thread &thread : threads)
    thread.join();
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

void checkFeasible(const Options &options, const Entry &entry,
                   const Inputs &inputs) {
  int ranks = entry.ranks;
  if ((entry.info().device == COMMFUSE_CPU) !=
      (options.rank.device == COMMFUSE_CPU))
    fail(options.file, " was compiled for ",
         entry.info().device == COMMFUSE_CPU
             ? "cpu; run it with --device cpu"
             : "cuda; run it with --device cuda or --device sim");
  if (int most = usesThreads(options) ? kMaxThreads : kMaxProcesses;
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
  int ranks = entry.ranks;
  Outcome outcome(options, entry, inputs);
  Rendezvous rendezvous(ranks,
                        /*takeTurns=*/options.rank.device == COMMFUSE_SIM);
  Job job{options, entry, inputs, outcome, rendezvous};
  Children children;
  if (usesThreads(options))
    children.start("the process of the ranks",
                   [&] { runThreads(job, children); });
  else
    for (int rank = 0; rank < ranks; ++rank)
      children.start(concat("rank ", rank), [&] { runRank(job, rank); });
  children.wait();
  return outcome;
}

} // namespace commfuse::run
