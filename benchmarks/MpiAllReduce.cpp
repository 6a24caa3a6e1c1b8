//===- MpiAllReduce.cpp - The CPU's all-reduce against MPI's --------------===//
//
// Run by mpirun. Times each function of a program, which must be one f32 sum
// over all ranks, against MPI_Allreduce out of place and against a memcpy of
// the tensor. They alternate on the same buffers. Each size gives a line of
// JSON.
//
// With COMMFUSE_DEEPSPEED_SHM, the peer is DeepSpeed's all-reduce instead. It
// works in place, so it spares a buffer.
//
//===----------------------------------------------------------------------===//

#include "MpiBenchmark.h"

#include <cstring>

#ifdef COMMFUSE_DEEPSPEED_SHM
void allReduceInDeepSpeed(float *data, size_t count);
#endif

using namespace commfuse::run;

namespace {

void compare(CommfuseRank *rank, int index, const CommfuseSignature &function) {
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
#ifdef COMMFUSE_DEEPSPEED_SHM
         allReduceInDeepSpeed(static_cast<float *>(result.data),
                              bytes / sizeof(float));
#else
         MPI_Allreduce(input.data, result.data, bytes / sizeof(float),
                       MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
#endif
       },
       [&] { std::memcpy(result.data, input.data, bytes); },
       [&] {
         check(commfuseCall(rank, function.name, &input, 1, &result, 1));
       }});
  if (index == 0)
    std::printf(
        R"({"case": "%zu KiB", "peer_us": %g, "us": %g, "speed": %g, "memcpy_share": %g})"
        "\n",
        bytes >> 10, timings[0].microseconds, timings[2].microseconds,
        timings[0].ratio, timings[1].ratio);
}

void benchmark(const MpiRank &self) {
  for (const CommfuseSignature *function : self.functions)
    compare(self.rank, self.index, *function);
}

} // namespace

int main(int argc, char **argv) { return runUnderMpi(argc, argv, benchmark); }
