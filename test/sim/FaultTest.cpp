//===- FaultTest.cpp - Bad addresses, bad launches and bad PTX ------------===//

#include "Snippet.h"

namespace commfuse::runtime::sim {
namespace {

TEST(Fault, ReportNamesKernelLineRankAndThread) {
  Bench bench({.gpus = 2});
  bench.enqueue(
      R"(mad.lo.u32 %r0, %block, 600, %t; mad.wide.u32 %d0, %r0, 4, %a;
                   ld.global.u32 %r1, [%d0];)",
      threads(425, 2), 1);
  EXPECT_THAT(bench.finish(),
              mentions("out-of-bounds access of 4 bytes",
                       "is byte 4096 of a 4096-byte allocation on rank 0",
                       "in ld.global.u32 by kernel 'test', PTX line 4, rank 1, "
                       "block (1,0,0), thread (424,0,0)"));
}

TEST(Fault, EverySpaceHasBounds) {
  EXPECT_THAT(Bench().run("st.global.u8 [%a-1], 0;"),
              mentions("is byte -1 of"));
  EXPECT_THAT(Bench().run("ld.u32 %r0, [%c];"),
              mentions("0x0 is in no live allocation"));
  EXPECT_THAT(Bench().run("st.shared.u32 [%s+4096], 0;", threads(1)),
              mentions("byte 4096 of the block's 4096"));
  EXPECT_THAT(Bench().run(".local .b32 word; st.local.u32 [word+4], 0;"),
              mentions("4 bytes of local memory"));
  EXPECT_THAT(Bench().run("ld.param.u64 %d0, [c+8];"),
              mentions("24 bytes of parameters"));
}

TEST(Fault, AccessesMustBeAligned) {
  EXPECT_THAT(Bench().run("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a+8];"),
              mentions("misaligned", "multiple of 16"));
  EXPECT_THAT(
      Bench().run("cp.async.ca.shared.global [%s+4], [%a], 8;", threads(1)),
      mentions("misaligned", "multiple of 8"));
  EXPECT_THAT(
      Bench().run("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+8];",
                  threads(32)),
      mentions("misaligned"));
}

TEST(Fault, FreedMemoryIsOutOfBounds) {
  Bench bench;
  bench.enqueue("st.global.u32 [%a], 1;");
  Rig::check(bench.driver.memFree(bench.a));
  EXPECT_THAT(bench.finish(), mentions("no live allocation"));
}

TEST(Fault, WarpInstructionsNeedTheirLanes) {
  EXPECT_THAT(
      Bench().run("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];",
                  threads(16)),
      mentions("all 32 threads"));
  EXPECT_THAT(Bench().run("bar.warp.sync 1;", threads(2)),
              mentions("not in its member mask", "thread (1,0,0)"));
}

TEST(Fault, BarrierOperandsAreChecked) {
  EXPECT_THAT(Bench().run("bar.sync 16;"), mentions("no barrier 16"));
  EXPECT_THAT(Bench().run("bar.sync 1, 48;"),
              mentions("multiple of 32, not 48"));
  EXPECT_THAT(
      Bench().run("and.b32 %r0, %t, 32; add.u32 %r0, %r0, 64; bar.sync 1, %r0;",
                  threads(64)),
      mentions("disagree on the count"));
}

TEST(Fault, IndexedBranchStaysInItsList) {
  std::string body =
      "list: .branchtargets even, odd; brx.idx %t, list;"
      "even: st.global.u32 [%a], 5; ret; odd: st.global.u32 [%a+4], 6;";
  Bench bench;
  ASSERT_EQ(bench.run(body, threads(2)), "");
  EXPECT_THAT(bench.download(bench.a, 2), testing::ElementsAre(5, 6));
  EXPECT_THAT(bench.run(body, threads(3)), mentions("no branch target 2"));
}

TEST(Fault, FailureIsSticky) {
  Bench bench;
  EXPECT_THAT(bench.run("trap;"), mentions("trapped"));
  EXPECT_THAT(errorOf([&] { bench.enqueue("ret;"); }), mentions("trapped"));
}

std::string refusalOf(const std::string &body, const Grid &grid = {},
                      const std::string &directives = "") {
  Bench bench;
  bench.directives = directives;
  return errorOf([&] { bench.enqueue(body, grid); });
}

TEST(Fault, LaunchLimits) {
  EXPECT_EQ(refusalOf("", {{1, 1, 1}, {1024, 1, 1}, 227 * 1024}), "");
  EXPECT_THAT(
      refusalOf("", threads(1025)),
      mentions("cannot launch kernel 'test' on rank 0", "(1025,1,1) threads"));
  EXPECT_THAT(refusalOf("", threads(1, 0)), mentions("a grid of (0,1,1)"));
  EXPECT_THAT(refusalOf("", {{1, 65536, 1}}),
              mentions("a grid of (1,65536,1)"));
  EXPECT_THAT(refusalOf("", {.sharedBytes = 227 * 1024 + 1}),
              mentions("dynamic shared memory"));
  EXPECT_THAT(refusalOf("", threads(65), ".maxntid 64"), mentions(".maxntid"));
  EXPECT_THAT(refusalOf("", threads(32), ".reqntid 64"), mentions(".reqntid"));
  EXPECT_THAT(refusalOf("", threads(512), ".maxnreg 255"),
              mentions("does not fit"));
}

TEST(Fault, LargeSharedMemoryNeedsOptingIn) {
  Bench bench;
  cu::Function function = bench.load(0, kernelWith(""), "test");
  void *parameters[] = {&bench.a, &bench.b, &bench.c};
  EXPECT_THAT(errorOf([&] {
                Rig::check(bench.driver.launchKernel(
                    function, 1, 1, 1, 1, 1, 1, 48 * 1024 + 1, bench.streams[0],
                    parameters, nullptr));
              }),
              mentions("limit of 49152"));
}

TEST(Fault, UnknownPtxIsNamed) {
  EXPECT_THAT(
      refusalOf("\ntcgen05.fence::before_thread_sync;"),
      mentions("PTX line 4, kernel 'test'",
               "unsupported instruction 'tcgen05.fence::before_thread_sync'"));
  EXPECT_THAT(refusalOf("add.sat.s32 %r0, %r0, 1;"), mentions("'add.sat.s32'"));
  EXPECT_THAT(refusalOf("mov.u32 %r0, %clock;"), mentions("'%clock'"));
  EXPECT_THAT(refusalOf("add.u32 %r0, %r0;"), mentions("too few operands"));
  EXPECT_THAT(refusalOf("add.u32 %r0 %r0;"),
              mentions("PTX line 3: expected ','"));
}

} // namespace

} // namespace commfuse::runtime::sim
