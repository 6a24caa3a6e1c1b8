//===- WaitTest.cpp - Spins, time-outs and deadlocks ----------------------===//

#include "Snippet.h"

namespace commfuse::runtime::sim {
namespace {

TEST(Wait, StuckMachineSaysWhoSpinsOnWhat) {
  Bench bench({.gpus = 2});
  bench.enqueue(spinOn("%b+8"), {}, 1);
  EXPECT_THAT(bench.finish(),
              mentions("stuck",
                       "kernel 'test', PTX line 3, rank 1, block (0,0,0), "
                       "thread (0,0,0) spins on",
                       "(byte 8 of a 4096-byte allocation on rank 0) = 0"));
  EXPECT_EQ(bench.run("st.release.sys.u32 [%b+8], 1;"), "");
  EXPECT_EQ(describeWaits(), "");
}

TEST(Wait, TimerMovesOnlyWhileTheMachineIsStuck) {
  Bench bench;
  bench.enqueue(
      "mov.u64 %d0, %globaltimer; st.global.u32 [%a], 1; mov.u64 %d1, "
      "%globaltimer;"
      "sub.u64 %d2, %d1, %d0; st.global.u64 [%a+8], %d2;"
      "again: ld.acquire.sys.u32 %r0, [%b]; setp.ne.u32 %p0, %r0, 0; @%p0 ret;"
      "nanosleep.u32 100; mov.u64 %d1, %globaltimer; sub.u64 %d2, %d1, %d0;"
      "setp.lt.u64 %p0, %d2, 1000000; @%p0 bra again; st.global.u64 [%a+16], "
      "%d2;");
  EXPECT_THAT(bench.finish(), mentions("spins on"));
  while (bench.finish().starts_with("stuck")) {
  }
  std::vector<uint64_t> elapsed = bench.download<uint64_t>(bench.a + 8, 2);
  EXPECT_EQ(elapsed[0], 0u);
  EXPECT_GE(elapsed[1], 1000000u);
}

TEST(Wait, SpinOverSeveralFlagsIsRecognised) {
  EXPECT_THAT(Bench().run("mov.u32 %r0, 0; again: mad.wide.u32 %d0, %r0, 4, "
                          "%b; ld.acquire.sys.u32 %r1, [%d0];"
                          "add.u32 %r0, %r0, 1; rem.u32 %r0, %r0, 3; "
                          "setp.eq.u32 %p0, %r1, 0; @%p0 bra again;"),
              mentions("spins on", "byte 0 ", "byte 4 ", "byte 8 "));
}

TEST(Wait, CountedPollIsNoSpin) {
  EXPECT_EQ(Bench().run("mov.u32 %r0, 0; again: ld.acquire.sys.u32 %r1, [%b]; "
                        "add.u32 %r0, %r0, 1;"
                        "setp.lt.u32 %p0, %r0, 5000; @%p0 bra again;"),
            "");
}

TEST(Wait, EndlessLoopStillReturnsToTheHost) {
  EXPECT_THAT(Bench().run("again: add.u64 %d0, %d0, 1; bra again;"),
              mentions("stuck", "is still running"));
}

TEST(Wait, LaneCanWaitForAnotherOfItsWarp) {
  std::string setter = "ret; setter: st.release.cta.u32 [%b], 1;";
  expectAlways("@%first bra setter;" + spinOn("%b") + setter, threads(32), "");
  expectAlways("@%first bra setter; again: add.u32 %r1, %r1, 1; "
               "ld.acquire.cta.u32 %r0, [%b];"
               "setp.eq.u32 %p0, %r0, 0; @%p0 bra again;" +
                   setter,
               threads(32), "");
}

TEST(Wait, BarriersThatCannotFillAreADeadlock) {
  expectAlways("shr.u32 %r0, %t, 5; bar.sync %r0;", threads(64),
               mentions("deadlock",
                        "PTX line 3, rank 0, block (0,0,0), thread (32,0,0) "
                        "waits in bar.sync at barrier 1, which 1 of 2 warps"));
  expectAlways("bar.sync 1;", threads(64), "");
}

TEST(Wait, CountedReductionPollsOnlyItsWarps) {
  // Warps 0 and 1 meet at barrier 1, and warps 2 and 3 at barrier 2.
  Bench bench;
  ASSERT_EQ(bench.run(R"(
    shr.u32 %r0, %t, 6; add.u32 %r0, %r0, 1; setp.eq.u32 %p0, %t, 100;
    bar.red.or.pred %p1, %r0, 64, %p0; selp.u32 %r1, 1, 0, %p1;
    mad.wide.u32 %d0, %t, 4, %a; st.global.u32 [%d0], %r1;)",
                      threads(128)),
            "");
  std::vector<uint32_t> expected(64, 0);
  expected.resize(128, 1);
  EXPECT_EQ(bench.download(bench.a, 128), expected);
}

TEST(Wait, ExitedWarpsDoNotHoldUpABarrier) {
  expectAlways("setp.ge.u32 %p0, %t, 40; @%p0 ret; bar.sync 0;", threads(96),
               "");
}

TEST(Wait, AlignedBarrierInDivergentCodeIsADeadlock) {
  auto body = [](const std::string &barrier) {
    return "@%first bra other;" + barrier + "ret; other:" + barrier;
  };
  expectAlways(body("bar.sync 0;"), threads(32),
               mentions("deadlock", "for the rest of its warp"));
  expectAlways(body("barrier.sync 0;"), threads(32), "");
  expectAlways(body("bar.warp.sync -1;"), threads(32), "");
}

TEST(Wait, OnlyResidentBlocksRun) {
  auto gridBarrier = [](unsigned blocks) {
    // Each block takes more than a third of a multiprocessor's shared memory.
    return Bench({.multiprocessors = 2})
        .run("red.release.gpu.add.u32 [%b], 1; mov.u32 %r1, %nctaid.x; again: "
             "ld.acquire.gpu.u32 %r0, [%b];"
             "setp.lt.u32 %p0, %r0, %r1; @%p0 bra again;",
             {{blocks, 1, 1}, {1, 1, 1}, 100 * 1024});
  };
  EXPECT_EQ(gridBarrier(4), "");
  EXPECT_THAT(gridBarrier(5), mentions("stuck", "1 of 5 blocks wait for room"));
}

TEST(Wait, HostTaskRunsOnceAllPartsHaveArrived) {
  Bench bench({.gpus = 2});
  auto task = std::make_shared<HostTask>(
      HostTask{"increment", 2, [&](TaskMemory &memory) {
                 memory.write(bench.b, 1)[0] =
                     std::byte(int(memory.read(bench.a, 1)[0]) + 1);
               }});
  bench.enqueue("st.global.u32 [%a], 41;");
  Rig::check(enqueueTaskPart(bench.streams[0], task));
  bench.enqueue("ld.global.u32 %r0, [%b]; st.global.u32 [%a], %r0;");
  EXPECT_THAT(bench.finish(),
              mentions("increment, rank 0 waits: 1 of 2 parts"));
  Rig::check(enqueueTaskPart(bench.streams[1], task));
  ASSERT_EQ(bench.finish(), "");
  EXPECT_EQ(bench.download(bench.a, 1)[0], 42u);
}

TEST(Wait, CancelledTaskReleasesItsStream) {
  Bench bench;
  auto task = std::make_shared<HostTask>(
      HostTask{"never", 2, [](TaskMemory &) { ADD_FAILURE(); }});
  Rig::check(enqueueTaskPart(bench.streams[0], task));
  EXPECT_THAT(bench.finish(), mentions("stuck"));
  cancelTask(task);
  EXPECT_EQ(bench.finish(), "");
}

} // namespace

} // namespace commfuse::runtime::sim
