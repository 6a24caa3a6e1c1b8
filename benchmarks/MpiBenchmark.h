//===- MpiBenchmark.h - Time a program against MPI --------------*- C++ -*-===//

#ifndef COMMFUSE_BENCHMARKS_MPIBENCHMARK_H
#define COMMFUSE_BENCHMARKS_MPIBENCHMARK_H

#include "RandomData.h"

#include "core/Backoff.h"

#include <functional>
#include <mpi.h>

namespace commfuse::run {

constexpr int kRounds = 31;

/// Per call, on the slowest rank.
inline double timeBurst(const std::function<void()> &call, int calls) {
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

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

struct Timing {
  double microseconds;
  /// How many times as fast as this contender the last one is.
  double ratio;
};

/// The contenders take turns, and each figure is a median over the rounds.
inline std::vector<Timing>
timeInTurns(const std::vector<std::function<void()>> &calls) {
  constexpr double kBurstMicroseconds = 4000;
  int burst = std::max(1.0, kBurstMicroseconds / timeBurst(calls.front(), 3));
  std::vector<std::vector<double>> times(calls.size()), ratios(calls.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < calls.size(); ++i)
      times[i].push_back(timeBurst(calls[i], burst));
    for (size_t i = 0; i < calls.size(); ++i)
      ratios[i].push_back(times[i].back() / times.back().back());
  }
  std::vector<Timing> timings;
  for (size_t i = 0; i < calls.size(); ++i)
    timings.push_back({median(times[i]), median(ratios[i])});
  return timings;
}

/// A rank of the program, which is also this process's rank in MPI.
struct MpiRank {
  CommfuseRank *rank;
  int index, size;
  std::span<const CommfuseSignature *const> functions;
};

inline void joinAndRun(const char *path, void (*benchmark)(const MpiRank &)) {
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
  benchmark({rank, options.rank, ranks,
             std::span(info.functions, info.functionCount)});
  check(commfuseDestroyRank(rank));
}

/// The main function of a benchmark that takes one compiled program.
inline int runUnderMpi(int argc, char **argv,
                       void (*benchmark)(const MpiRank &)) {
  MPI_Init(&argc, &argv);
  try {
    if (argc != 2)
      fail("give one compiled program");
    joinAndRun(argv[1], benchmark);
  } catch (const Error &error) {
    std::fprintf(stderr, "%s: error: %s\n", argv[0], error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  return MPI_Finalize();
}

} // namespace commfuse::run

#endif // COMMFUSE_BENCHMARKS_MPIBENCHMARK_H
