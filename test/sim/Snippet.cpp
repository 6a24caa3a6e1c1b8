//===- Snippet.cpp - Tests written as a few lines of PTX ------------------===//

#include "Snippet.h"

#include "core/Error.h"

#include <numeric>

namespace commfuse::runtime::sim {

std::string kernelWith(const std::string &body, const std::string &directives) {
  return concat(
      ".version 8.6 .target sm_90a .address_size 64 "
      ".extern .shared .align 1024 .b8 dynamic[];\n"
      ".entry test(.param .u64 a, .param .u64 b, .param .u64 c) ",
      directives,
      " { .reg .b64 %a, %b, %c, %d<8>; .reg .b32 %t, %block, %s, %r<64>;"
      ".reg .b16 %h<4>; .reg .pred %first, %p<4>;"
      "ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; ld.param.u64 %c, [c];"
      "mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x;"
      "mov.u32 %s, dynamic; setp.eq.u32 %first, %t, 0;\n",
      body, "\n}");
}

std::string spinOn(const std::string &address, const std::string &load) {
  return concat("{ .reg .b32 seen; .reg .pred unset; again: ", load,
                ".u32 seen, [", address,
                "]; setp.eq.u32 unset, seen, 0; @unset bra again; }");
}

std::string awaitPhase(const std::string &address, int parity,
                       const std::string &qualifiers) {
  return concat("{ .reg .pred over; again: mbarrier.try_wait.parity",
                qualifiers, ".shared.b64 over, [", address, "], ", parity,
                "; @!over bra again; }");
}

std::string initMBarrier(const std::string &address, unsigned count) {
  return concat("@%first mbarrier.init.shared.b64 [", address, "], ", count,
                "; bar.sync 0;");
}

std::string replaced(std::string text, const std::string &from,
                     const std::string &to) {
  size_t position = text.find(from);
  if (position == text.npos)
    fail("'", from, "' does not occur in: ", text);
  return text.replace(position, from.size(), to);
}

std::vector<uint32_t> countUp(size_t count) {
  std::vector<uint32_t> words(count);
  std::iota(words.begin(), words.end(), 0);
  return words;
}

Bench::Bench(const Options &options)
    : Rig(options), a(upload(0, std::vector<uint32_t>(kWords))),
      b(upload(0, std::vector<uint32_t>(kWords))) {}

void Bench::enqueue(const std::string &body, const Grid &grid, int gpu) {
  void *parameters[] = {&a, &b, &c};
  launch(gpu, load(gpu, kernelWith(body, directives), "test"), grid,
         parameters);
}

std::string Bench::run(const std::string &body, const Grid &grid) {
  enqueue(body, grid);
  return finish();
}

std::string errorOf(const std::function<void()> &action) {
  try {
    action();
  } catch (const Error &error) {
    return error.what();
  }
  return "";
}

void expectAlways(const std::function<std::string(uint64_t seed)> &report,
                  const testing::Matcher<std::string> &matcher) {
  for (uint64_t seed : kSeeds)
    EXPECT_THAT(report(seed), matcher) << "with seed " << seed;
}

void expectAlways(const std::string &body, const Grid &grid,
                  const testing::Matcher<std::string> &matcher,
                  const std::string &directives) {
  SCOPED_TRACE(body);
  expectAlways(
      [&](uint64_t seed) {
        Bench bench({.seed = seed});
        bench.directives = directives;
        return bench.run(body, grid);
      },
      matcher);
}

} // namespace commfuse::runtime::sim
