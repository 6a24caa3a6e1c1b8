//===- MpiAllReduce.cpp - The CPU's all-reduce against MPI's --------------===//
//
// Run by mpirun. Times each function of a program, which must be one f32 sum
// over all ranks, against MPI_Allreduce out of place. The two alternate on the
// same buffers.
//
//===----------------------------------------------------------------------===//

#include "MpiBenchmark.h"

#include <cmath>

using namespace commfuse::run;

namespace {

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

  std::vector<Timing> timings = timeInTurns(
      {[&] {
         MPI_Allreduce(input.data, result.data, bytes / sizeof(float),
                       MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
       },
       [&] {
         check(commfuseCall(rank, function.name, &input, 1, &result, 1));
       }});
  if (index == 0)
    std::printf("%8zu %10.2f %11.2f %6.2f\n", bytes >> 10,
                timings[0].microseconds, timings[1].microseconds,
                timings[0].ratio);
  return timings[0].ratio;
}

void benchmark(const MpiRank &self) {
  if (self.index == 0)
    std::printf("Measured on %d cpu ranks; medians of %d pairs of bursts\n"
                "     KiB     MPI us commfuse us  speed\n",
                self.size, kRounds);
  double logs = 0;
  for (const CommfuseSignature *function : self.functions)
    logs += std::log(compare(self.rank, self.index, *function));
  if (self.index == 0)
    std::printf("Geometric mean of the speeds: %.2f\n",
                std::exp(logs / self.functions.size()));
}

} // namespace

int main(int argc, char **argv) { return runUnderMpi(argc, argv, benchmark); }
