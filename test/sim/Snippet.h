//===- Snippet.h - Tests written as a few lines of PTX ----------*- C++ -*-===//

#ifndef COMMFUSE_TEST_SIM_SNIPPET_H
#define COMMFUSE_TEST_SIM_SNIPPET_H

#include "Rig.h"

#include <gmock/gmock.h>

namespace commfuse::runtime::sim {

/// One seed for each style of schedule.
constexpr uint64_t kSeeds[] = {0, 1, 2, 3};

/// A kernel named "test" around `body`, which finds ready:
///   %a, %b, %c        its three 64-bit parameters
///   %t, %block        %tid.x and %ctaid.x
///   %first            whether %t is 0
///   %s                the address of dynamic shared memory
///   %p<4>, %h<4>, %r<64>, %d<8>   scratch registers
/// The body begins on line `kBodyLine`.
std::string kernelWith(const std::string &body,
                       const std::string &directives = "");
constexpr unsigned kBodyLine = 3;

/// Spins until the word at `address` is not 0. `load` is the opcode.
std::string spinOn(const std::string &address,
                   const std::string &load = "ld.acquire.sys");

/// Spins until the phase with that parity is over. `qualifiers` has its dot.
std::string awaitPhase(const std::string &address, int parity = 0,
                       const std::string &qualifiers = "");

/// Thread 0 initializes an mbarrier, and the block's barrier follows.
std::string initMBarrier(const std::string &address, unsigned count);

/// `text` with `to` in place of `from`, which must occur in it.
std::string replaced(std::string text, const std::string &from,
                     const std::string &to = "");

/// A rig whose GPU 0 holds two zeroed buffers, passed as %a and %b.
class Bench : public Rig {
public:
  static constexpr size_t kWords = 1024;

  explicit Bench(const Options &options = {});

  void enqueue(const std::string &body, const Grid &grid = {}, int gpu = 0);
  /// Returns as `finish` does.
  std::string run(const std::string &body, const Grid &grid = {});

  /// Makes %a point to a fresh copy of `words`.
  void setA(const std::vector<uint32_t> &words) { a = upload(0, words); }

  cu::DevicePtr a, b;
  uint64_t c = 0;
  std::string directives;
};

constexpr Grid threads(unsigned count, unsigned blocks = 1) {
  return {{blocks, 1, 1}, {count, 1, 1}, 4096};
}

/// 0, 1, 2 and so on.
std::vector<uint32_t> countUp(size_t count);

/// The message of the error that `action` throws; empty if it throws none.
std::string errorOf(const std::function<void()> &action);

template <typename... Parts>
auto mentions(const Parts &...parts) {
  return testing::AllOf(testing::HasSubstr(parts)...);
}

inline const auto race = mentions("data race");

/// Expects `report` to match for every seed.
void expectAlways(const std::function<std::string(uint64_t seed)> &report,
                  const testing::Matcher<std::string> &matcher);
/// The same for `body` on a fresh bench.
void expectAlways(const std::string &body, const Grid &grid,
                  const testing::Matcher<std::string> &matcher,
                  const std::string &directives = "");

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_TEST_SIM_SNIPPET_H
