//===- MultimemTest.cpp - Multicast ranges across ranks -------------------===//

#include "Snippet.h"

#include "core/Error.h"

#include <set>

namespace commfuse::runtime::sim {
namespace {

/// %c is a multicast address for one buffer on each GPU, and %a is the buffer
/// of the GPU that runs the kernel.
class Team : public Bench {
public:
  static constexpr int kGpus = 3;

  /// Each buffer is zero but for its first word.
  explicit Team(uint64_t seed, std::array<uint32_t, kGpus> firstWords = {})
      : Bench({.gpus = kGpus, .seed = seed}) {
    for (int gpu = 0; gpu < kGpus; ++gpu) {
      std::vector<uint32_t> words(16);
      words[0] = firstWords[gpu];
      members.push_back(upload(gpu, words));
    }
    cu::DevicePtr multicast = 0;
    check(createMulticast(&multicast, members, 64));
    c = multicast;
  }

  /// %b holds the rank.
  std::string runEverywhere(const std::string &body) {
    for (int gpu = 0; gpu < kGpus; ++gpu) {
      a = members[gpu];
      b = gpu;
      enqueue(body, {}, gpu);
    }
    return finish();
  }

  std::vector<cu::DevicePtr> members;
};

/// Returns once all ranks have arrived, with the counter at that byte.
std::string barrierAt(unsigned offset) {
  return concat("multimem.red.release.sys.global.add.u32 [%c+", offset, "], 1;",
                "{ again: ld.acquire.sys.u32 %r9, [%a+", offset,
                "]; setp.lt.u32 %p0, %r9, 3; @%p0 bra again; }");
}

/// Each rank contributes rank + 1 to three words, and reduces one for all.
const std::string allReduce = R"(
  cvt.u32.u64 %r0, %b; mad.wide.u32 %d0, %r0, 4, %c; add.u32 %r0, %r0, 1;
  mul.lo.u32 %r1, %r0, 10; mul.lo.u32 %r2, %r0, 100;
  st.global.v4.u32 [%a], {%r0, %r1, %r2, 0};)" +
                              barrierAt(32) + R"(
  fence.proxy.alias; // before
  multimem.ld_reduce.global.add.u32 %r3, [%d0];
  multimem.st.global.u32 [%d0], %r3;)" +
                              barrierAt(36) + R"(
  fence.proxy.alias; // after
  ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a];)";

TEST(Multimem, AllReduce) {
  for (uint64_t seed : kSeeds) {
    Team team(seed);
    ASSERT_EQ(team.runEverywhere(allReduce), "");
    for (cu::DevicePtr member : team.members)
      EXPECT_THAT(
          team.download(member, 3),
          testing::ElementsAre(1 + 2 + 3, 10 + 20 + 30, 100 + 200 + 300));
  }
}

void expectOfTeam(const std::string &body,
                  const testing::Matcher<std::string> &matcher) {
  SCOPED_TRACE(body);
  expectAlways([&](uint64_t seed) { return Team(seed).runEverywhere(body); },
               matcher);
}

TEST(Multimem, NeedsAliasFencesAndBarriers) {
  auto missing = mentions("missing fence.proxy.alias", "multimem");
  expectOfTeam(replaced(allReduce, "fence.proxy.alias; // before"), missing);
  expectOfTeam(replaced(allReduce, "fence.proxy.alias; // after"), missing);
  expectOfTeam(replaced(allReduce, barrierAt(32)), race);
  expectOfTeam(replaced(allReduce, barrierAt(36)), race);
  expectOfTeam(replaced(allReduce, "red.release", "red.relaxed"), race);
  expectOfTeam(replaced(allReduce, "release.sys", "release.gpu"), race);
}

TEST(Multimem, AddressesDoNotMix) {
  expectOfTeam("ld.global.u32 %r0, [%c];", mentions("only multimem may use"));
  expectOfTeam("multimem.ld_reduce.add.u32 %r0, [%a];",
               mentions("not within a multicast range"));
  expectOfTeam("multimem.ld_reduce.add.u32 %r0, [%c+64];",
               mentions("not within a multicast range"));
  expectOfTeam("multimem.ld_reduce.add.u32 %r0, [%c+2];",
               mentions("misaligned"));
}

TEST(Multimem, HalvesAccumulateInTheirOwnTypeUnlessAsked) {
  // Pairs of bf16: 256 + 1 + 1 in the low half, which has steps of 2 there, and
  // 1 + 1 + 1 in the high half.
  auto sums = [](const std::string &accumulation) {
    std::set<uint32_t> found;
    for (uint64_t seed : kSeeds) {
      Team team(seed, {0x3f80'4380, 0x3f80'3f80, 0x3f80'3f80});
      EXPECT_EQ(
          team.run("multimem.ld_reduce.add" + accumulation +
                   ".v2.bf16x2 {%r0, %r1}, [%c]; st.global.u32 [%b], %r0;"),
          "");
      found.insert(team.download(team.b, 1)[0]);
    }
    return found;
  };
  constexpr uint32_t exact = 0x4040'4381, rounded = 0x4040'4380;
  EXPECT_THAT(sums(".acc::f32"), testing::ElementsAre(exact));
  EXPECT_THAT(sums(""), testing::ElementsAre(rounded, exact));
}

TEST(Multimem, RangeNeedsOneLiveBufferPerGpu) {
  Team team(0);
  auto errorFor = [](std::vector<cu::DevicePtr> members, size_t bytes) {
    cu::DevicePtr address = 0;
    return errorOf(
        [&] { Rig::check(createMulticast(&address, members, bytes)); });
  };
  EXPECT_THAT(errorFor({team.a, team.b}, 64),
              mentions("rank 0 is bound to a multicast range twice"));
  EXPECT_THAT(errorFor(team.members, 68), mentions("cannot bind 68 bytes"));
  Rig::check(team.driver.memFree(team.c));
  EXPECT_THAT(team.run("multimem.st.u32 [%c], 1;"),
              mentions("not within a multicast range"));
}

} // namespace

} // namespace commfuse::runtime::sim
