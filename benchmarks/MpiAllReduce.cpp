//===- MpiAllReduce.cpp - The CPU's all-reduce against MPI's --------------===//
//
// Run by mpirun. Times each function of a program, which must be one f32 sum
// over all ranks, against MPI_Allreduce out of place. The two alternate on the
// same buffers.
//
//===----------------------------------------------------------------------===//

#include "RandomData.h"

#include "core/Backoff.h"

#include <cmath>
#include <functional>
#include <mpi.h>

using namespace commfuse::run;

namespace {

constexpr int kRounds = 31;
constexpr double kBurstMicroseconds = 4000;

/// Per call, on the slowest rank.
double timeBurst(const std::function<void()> &call, int calls) {
  // This lines the ranks up, and gives the caches to this side's buffers.
  call();
  Clock::time_point start = Clock::now();
  for (int i = 0; i < calls; ++i)
    call();
  double time =
      std::chrono::duration<double, std::micro>(Clock::now() - start).count() /
      calls;
  MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return time;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Returns how many times as fast as MPI the function is.
double compare(CommfuseRank *rank, int index,
               const CommfuseSignature &function) {
  if (function.argumentCount != 1 || function.resultCount != 1 ||
      function.arguments[0].type != COMMFUSE_F32 ||
      TensorType::of(function.arguments[0]) !=
          TensorType::of(function.results[0]))
    fail(function.name, " must take and return one f32 tensor");
  CommfuseTensor input = function.arguments[0], result = function.results[0];
  size_t bytes = TensorType::of(input).bytes();
  check(commfuseAllocate(rank, bytes, &input.data));
  check(commfuseAllocate(rank, bytes, &result.data));
  std::seed_seq seed{index};
  fillRandomly(ElementType::F32, seed,
               {static_cast<std::byte *>(input.data), bytes});

  std::function<void()> calls[] = {
      [&] {
        MPI_Allreduce(input.data, result.data, bytes / sizeof(float), MPI_FLOAT,
                      MPI_SUM, MPI_COMM_WORLD);
      },
      [&] { check(commfuseCall(rank, function.name, &input, 1, &result, 1)); }};
  int burst = std::max(1.0, kBurstMicroseconds / timeBurst(calls[0], 3));
  std::vector<double> theirs, ours, ratios;
  for (int round = 0; round < kRounds; ++round) {
    theirs.push_back(timeBurst(calls[0], burst));
    ours.push_back(timeBurst(calls[1], burst));
    ratios.push_back(theirs.back() / ours.back());
  }
  if (index == 0)
    std::printf("%8zu %10.2f %11.2f %6.2f\n", bytes >> 10, median(theirs),
                median(ours), median(ratios));
  return median(ratios);
}

void benchmark(const char *path) {
  CommfuseRankOptions options{.structSize = sizeof(options)};
  MPI_Comm_rank(MPI_COMM_WORLD, &options.rank);
  options.allGather = [](void *, const void *own, void *all, size_t bytes) {
    return MPI_Allgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE,
                         MPI_COMM_WORLD);
  };
  OwnedProgram program = openProgram(path);
  const CommfuseProgramInfo &info = *commfuseGetProgramInfo(program.get());
  int ranks;
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (ranks != info.rankCount)
    fail("the program has ", info.rankCount, " ranks, and MPI has ", ranks);
  CommfuseRank *rank;
  check(commfuseCreateRank(program.get(), &options, &rank));

  if (options.rank == 0)
    std::printf("Measured on %d cpu ranks; medians of %d pairs of bursts\n"
                "     KiB     MPI us commfuse us  speed\n",
                ranks, kRounds);
  double logs = 0;
  for (const CommfuseSignature *function :
       std::span(info.functions, info.functionCount))
    logs += std::log(compare(rank, options.rank, *function));
  if (options.rank == 0)
    std::printf("Geometric mean of the speeds: %.2f\n",
                std::exp(logs / info.functionCount));
  check(commfuseDestroyRank(rank));
}

} // namespace

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  try {
    if (argc != 2)
      fail("give one compiled program");
    benchmark(argv[1]);
  } catch (const Error &error) {
    std::fprintf(stderr, "commfuse-bench-mpi: error: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}
