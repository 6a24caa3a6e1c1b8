//===- CpuOverhead.cpp - What a collective adds to a GEMM on the CPU ------===//
//
// Times each function of a program, which must be one f32 GEMM with a
// collective on its rows, against the same GEMM called straight in oneDNN. The
// two alternate on the same operands, so that noise reaches both alike.
//
//===----------------------------------------------------------------------===//

#include "Children.h"
#include "RandomData.h"
#include "Ranks.h"

#include "core/Backoff.h"

#include <oneapi/dnnl/dnnl.hpp>

using namespace commfuse::run;

namespace {

constexpr int kWarmUps = 3, kPairs = 101;

/// oneDNN with its default settings, and none of the runtime's code.
std::function<void()> prepareAlone(int64_t m, int64_t n, int64_t k, void *lhs,
                                   void *weight, void *result) {
  using Memory = dnnl::memory;
  dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  auto wrap = [&](int64_t rows, int64_t columns, void *data) {
    return Memory(
        {{rows, columns}, Memory::data_type::f32, Memory::format_tag::ab},
        engine, data);
  };
  Memory a = wrap(m, k, lhs), b = wrap(k, n, weight), c = wrap(m, n, result);
#if DNNL_VERSION_MAJOR >= 3
  dnnl::matmul matmul({engine, a.get_desc(), b.get_desc(), c.get_desc()});
#else
  dnnl::matmul matmul({{a.get_desc(), b.get_desc(), c.get_desc()}, engine});
#endif
  return [=, stream = dnnl::stream(engine)]() mutable {
    matmul.execute(
        stream, {{DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}});
    stream.wait();
  };
}

void *allocateRandom(CommfuseRank *rank, size_t count) {
  void *data;
  check(commfuseAllocate(rank, count * sizeof(float), &data));
  std::seed_seq seed;
  fillRandomly(ElementType::F32, seed,
               {static_cast<std::byte *>(data), count * sizeof(float)});
  return data;
}

/// In milliseconds, on the slowest rank.
double timeOnce(Rendezvous::Member &member, const std::function<void()> &work) {
  member.barrier();
  Clock::time_point start = Clock::now();
  work();
  return member.maximum(
      std::chrono::duration<double, std::milli>(Clock::now() - start).count());
}

double quantile(std::vector<double> values, double fraction) {
  std::ranges::sort(values);
  return values[std::lround(fraction * (values.size() - 1))];
}

/// Returns a row of the table.
std::string compare(CommfuseRank *rank, Rendezvous::Member &member,
                    const CommfuseSignature &function) {
  if (function.argumentCount != 2 || function.resultCount != 1)
    fail(function.name, " must take two matrices and return one");
  CommfuseTensor tensors[] = {function.arguments[0], function.arguments[1],
                              function.results[0]};
  for (const CommfuseTensor &tensor : tensors)
    if (tensor.type != COMMFUSE_F32 || tensor.dimensionCount != 2)
      fail(function.name, " has a tensor that is no f32 matrix");
  auto &[lhs, weight, result] = tensors;
  int64_t m = std::max(lhs.shape[0], result.shape[0]), n = result.shape[1],
          k = lhs.shape[1];
  lhs.data = allocateRandom(rank, m * k);
  weight.data = allocateRandom(rank, k * n);
  result.data = allocateRandom(rank, m * n);

  std::function<void()> work[] = {
      prepareAlone(m, n, k, lhs.data, weight.data, result.data),
      [&] { check(commfuseCall(rank, function.name, &lhs, 2, &result, 1)); }};
  std::vector<double> alone, whole, ratios;
  for (int pair = -kWarmUps; pair < kPairs; ++pair) {
    double times[2];
    // Going second could be an advantage, so they take turns.
    for (int which : {pair & 1, ~pair & 1})
      times[which] = timeOnce(member, work[which]);
    if (pair < 0)
      continue;
    alone.push_back(times[0]);
    whole.push_back(times[1]);
    ratios.push_back(times[1] / times[0]);
  }
  char row[200];
  std::snprintf(row, sizeof(row), "%-24s %-14s %9.2f %9.2f %6.3f  %.3f-%.3f",
                function.name, concat(m, "x", n, "x", k).c_str(),
                quantile(alone, 0.5), quantile(whole, 0.5),
                quantile(ratios, 0.5), quantile(ratios, 0.25),
                quantile(ratios, 0.75));
  return row;
}

void runRank(const CommfuseProgram *program, const CommfuseRankOptions &options,
             Rendezvous::Member &member) {
  CommfuseRank *rank;
  check(commfuseCreateRank(program, &options, &rank));
  const CommfuseProgramInfo &info = *commfuseGetProgramInfo(program);
  for (const CommfuseSignature *function :
       std::span(info.functions, info.functionCount))
    if (std::string row = compare(rank, member, *function); options.rank == 0)
      std::puts(row.c_str());
  check(commfuseDestroyRank(rank));
}

void benchmark(const char *path) {
  // OpenMP reads this as it loads, so it is too late to set it here.
  if (const char *threads = std::getenv("OMP_NUM_THREADS");
      !threads || std::strcmp(threads, "1") != 0)
    fail("set OMP_NUM_THREADS=1, so that oneDNN alone has one thread too");
  OwnedProgram program = openProgram(path);
  int ranks = commfuseGetProgramInfo(program.get())->rankCount;
  std::printf("Measured on %d cpu ranks of one thread; medians of %d pairs\n"
              "%-24s %-14s %9s %9s %6s  quartiles\n",
              ranks, kPairs, "function", "MxNxK", "oneDNN ms", "whole ms",
              "ratio");
  runRanks({.structSize = sizeof(CommfuseRankOptions), .cpuThreads = 1}, ranks,
           std::bind_front(runRank, program.get()));
}

} // namespace

int main(int argc, char **argv) {
  return runTool("commfuse-bench-cpu", [&] {
    if (argc != 2)
      fail("give one compiled program");
    benchmark(argv[1]);
  });
}
