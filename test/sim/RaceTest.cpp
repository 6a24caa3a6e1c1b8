//===- RaceTest.cpp - Data races, and the order that prevents them --------===//

#include "Snippet.h"

namespace commfuse::runtime::sim {
namespace {

/// Rank 1 writes %a and then `signal`s; rank 0 `await`s and then reads %a.
void expectMessage(const std::string &signal, const std::string &await,
                   const testing::Matcher<std::string> &matcher) {
  SCOPED_TRACE(signal + " / " + await);
  expectAlways(
      [&](uint64_t seed) {
        Bench bench({.gpus = 2, .seed = seed});
        bench.enqueue(await + "ld.global.u32 %r0, [%a];", {}, 0);
        bench.enqueue("st.global.u32 [%a], 7;" + signal, {}, 1);
        return bench.finish();
      },
      matcher);
}

const std::string releaseSys = "st.release.sys.u32 [%b], 1;";

TEST(Race, ReleaseAndAcquireAtSystemScopeOrderRanks) {
  expectMessage(releaseSys, spinOn("%b"), "");
  expectMessage("red.release.sys.add.u32 [%b], 1;", spinOn("%b"), "");
}

TEST(Race, ReportNamesBothSides) {
  expectMessage(
      "st.relaxed.sys.u32 [%b], 1;", spinOn("%b") + "\n",
      mentions("data race at global address",
               "byte 0 of a 4096-byte allocation on rank 0",
               "earlier: weak write by kernel 'test', PTX line 3, rank 1, "
               "block (0,0,0), thread (0,0,0)",
               "later: weak read by kernel 'test', PTX line 4, rank 0"));
}

TEST(Race, RelaxedFlagsOrderNothing) {
  expectMessage(releaseSys, spinOn("%b", "ld.relaxed.sys"), race);
  expectMessage("st.volatile.u32 [%b], 1;", spinOn("%b", "ld.volatile"), race);
}

TEST(Race, GpuScopeDoesNotReachAnotherRank) {
  expectMessage("st.release.gpu.u32 [%b], 1;", spinOn("%b"),
                mentions("data race", ".gpu write"));
  expectMessage(releaseSys, spinOn("%b", "ld.acquire.gpu"),
                mentions("data race", ".gpu read"));
}

TEST(Race, FencesCompleteRelaxedFlags) {
  std::string store = "st.relaxed.sys.u32 [%b], 1;",
              poll = spinOn("%b", "ld.relaxed.sys");
  expectMessage("fence.acq_rel.sys;" + store, poll + "membar.sys;", "");
  expectMessage("fence.acq_rel.gpu;" + store, poll + "membar.sys;", race);
  expectMessage("fence.acq_rel.sys;" + store, poll + "membar.gl;", race);
  expectMessage(store + "fence.acq_rel.sys;", poll + "membar.sys;", race);
}

TEST(Race, ReleaseCoversOnlyWhatCameBefore) {
  expectMessage(releaseSys + "st.global.u32 [%a], 8;", spinOn("%b"), race);
}

TEST(Race, BlockScopeDoesNotReachAnotherBlock) {
  auto body = [](const std::string &scope) {
    return "setp.eq.u32 %p0, %block, 0; @%p0 bra reader; st.global.u32 [%a], "
           "7; st.release." +
           scope +
           ".u32 [%b], 1; ret; reader:" + spinOn("%b", "ld.acquire." + scope) +
           "ld.global.u32 %r0, [%a];";
  };
  expectAlways(body("gpu"), threads(1, 2), "");
  expectAlways(body("cta"), threads(1, 2), race);
}

/// Each thread writes its word of shared memory, and reads that of thread
/// `%t ^ distance`.
std::string swapWords(const std::string &between, unsigned distance) {
  return "mad.lo.u32 %r0, %t, 4, %s; st.shared.u32 [%r0], %t;" + between +
         "xor.b32 %r0, %r0, " + std::to_string(4 * distance) +
         "; ld.shared.u32 %r1, [%r0];";
}

TEST(Race, BarrierOrdersWarps) {
  expectAlways(swapWords("bar.sync 0;", 32), threads(64), "");
  expectAlways(swapWords("", 32), threads(64),
               mentions("data race at shared address"));
  expectAlways(swapWords("bar.warp.sync -1;", 32), threads(64), race);
}

TEST(Race, LanesOfAWarpAreSeparateThreads) {
  expectAlways(swapWords("bar.warp.sync -1;", 1), threads(32), "");
  expectAlways(swapWords("", 1), threads(32), race);
}

TEST(Race, NumberedBarrierOrdersOnlyItsWarps) {
  std::string inPairs = "shr.u32 %r2, %t, 6; bar.sync %r2, 64;";
  expectAlways(swapWords(inPairs, 32), threads(128), "");
  expectAlways(swapWords(inPairs, 64), threads(128), race);
}

TEST(Race, ArrivingReleasesButDoesNotAcquire) {
  auto body = [](const std::string &writer, const std::string &reader) {
    return "setp.lt.u32 %p0, %t, 32; @%first st.shared.u32 [%s], 1; @%p0 bar." +
           writer + " 1, 64; @!%p0 bar." + reader +
           " 1, 64; @!%p0 ld.shared.u32 %r0, [%s];";
  };
  expectAlways(body("arrive", "sync"), threads(64), "");
  expectAlways(body("sync", "arrive"), threads(64), race);
}

TEST(Race, WriteAfterReadNeedsOrderToo) {
  std::string read = "ld.global.u32 %r0, [%a];",
              write = "@%first st.global.u32 [%a], 1;";
  expectAlways(read + "bar.sync 0;" + write, threads(64), "");
  expectAlways(read + write, threads(64), race);
}

TEST(Race, NeighbouringBytesDoNotConflict) {
  expectAlways(
      "cvt.u64.u32 %d0, %t; add.u64 %d0, %d0, %a; st.global.u8 [%d0], %t;",
      threads(64), "");
}

TEST(Race, OneStoreMayRepeatAValueWithinABlock) {
  expectAlways("st.global.u32 [%a], 5;", threads(64), "");
  expectAlways("st.global.u32 [%a], %t;", threads(64), race);
  expectAlways("st.global.u32 [%a], 5;", threads(1, 2), race);
}

/// The last block to count itself in reads what all blocks wrote.
std::string lastBlockReads(const std::string &barrier,
                           const std::string &order) {
  return "mad.lo.u32 %r0, %block, 64, %t; mad.wide.u32 %d0, %r0, 4, %a; "
         "st.global.u32 [%d0], 1;" +
         barrier + "@!%first ret; atom." + order +
         ".gpu.inc.u32 %r1, [%b], 99; setp.ne.u32 %p0, %r1, 2; @%p0 ret;"
         "ld.global.u32 %r2, [%a+252]; ld.global.u32 %r2, [%a+508]; "
         "ld.global.u32 %r2, [%a+764];"
         "st.global.u32 [%b], 0;";
}

TEST(Race, OrderPassesThroughBarriersAndAtomics) {
  expectAlways(lastBlockReads("bar.sync 0;", "acq_rel"), threads(64, 3), "");
  expectAlways(lastBlockReads("", "acq_rel"), threads(64, 3), race);
  expectAlways(lastBlockReads("bar.sync 0;", "release"), threads(64, 3), race);
  expectAlways(lastBlockReads("bar.sync 0;", "acquire"), threads(64, 3), race);
}

TEST(Race, AsyncCopyIsInFlightUntilItsGroupIsAwaited) {
  auto body = [](const std::string &after) {
    return "cp.async.cg.shared.global [%s], [%a], 16; cp.async.commit_group;"
           "cp.async.cg.shared.global [%s+16], [%a+16], 16; "
           "cp.async.commit_group;"
           "cp.async.wait_group 1;" +
           after;
  };
  expectAlways(body("ld.shared.u32 %r0, [%s]; st.global.u32 [%a], 1;"),
               threads(1), "");
  expectAlways(body("bar.sync 0; ld.shared.u32 %r0, [%s+16];"), threads(1),
               mentions("in-flight weak cp.async write"));
  expectAlways(body("st.global.u32 [%a+16], 1;"), threads(1),
               mentions("in-flight weak read"));
}

TEST(Race, AsyncCopyNeedsABarrierAfterItsWait) {
  std::string copy = "@%first cp.async.ca.shared.global [%s], [%a], 4;",
              read = "ld.shared.u32 %r0, [%s];";
  expectAlways(copy + "cp.async.wait_all; bar.sync 0;" + read, threads(64), "");
  expectAlways(copy + "bar.sync 0; cp.async.wait_all;" + read, threads(64),
               race);
}

TEST(Race, NonCoherentLoadMustNotSeeThisLaunchsData) {
  expectMessage(releaseSys, spinOn("%b") + "ld.global.nc.u32 %r0, [%a];",
                mentions("ld.global.nc of data written since the launch"));
  Bench bench;
  bench.enqueue("st.global.u32 [%a], 1;");
  EXPECT_EQ(bench.run("ld.global.nc.u32 %r0, [%a];"), "");
}

TEST(Race, EventsOrderStreams) {
  auto report = [](bool waits) {
    return [=](uint64_t seed) {
      Bench bench({.gpus = 2, .seed = seed});
      cu::Event event = nullptr;
      Rig::check(bench.driver.eventCreate(&event, cu::kEventDisableTiming));
      bench.enqueue("st.global.u32 [%a], 1;");
      Rig::check(bench.driver.eventRecord(event, bench.streams[0]));
      if (waits)
        Rig::check(bench.driver.streamWaitEvent(bench.streams[1], event, 0));
      Rig::check(
          bench.driver.memcpyAsync(bench.b, bench.a, 64, bench.streams[1]));
      return bench.finish();
    };
  };
  expectAlways(report(true), "");
  expectAlways(report(false), mentions("data race", "memcpy, rank 1"));
}

TEST(Race, WordCopyReleasesItsStreamsEarlierWork) {
  auto report = [](size_t flagBytes) {
    return [=](uint64_t seed) {
      Bench bench({.gpus = 2, .seed = seed});
      cu::DevicePtr ones = bench.upload(1, std::vector<uint32_t>(16, 1));
      bench.enqueue(spinOn("%b"));
      // What the first kernel acquired passes on to the second.
      bench.enqueue("ld.global.u32 %r0, [%a];");
      Rig::check(bench.driver.memcpyAsync(bench.a, ones, 64, bench.streams[1]));
      Rig::check(
          bench.driver.memcpyAsync(bench.b, ones, flagBytes, bench.streams[1]));
      return bench.finish();
    };
  };
  expectAlways(report(4), "");
  expectAlways(report(12), race);
}

TEST(Race, CheckCanBeTurnedOff) {
  EXPECT_EQ(
      Bench({.checkRaces = false}).run("st.global.u32 [%a], %t;", threads(64)),
      "");
}

} // namespace

} // namespace commfuse::runtime::sim
