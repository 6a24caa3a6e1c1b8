//===- WarpgroupTest.cpp - The rules of wgmma and setmaxnreg --------------===//

#include "Snippet.h"

#include "core/Error.h"

#include <bit>

namespace commfuse::runtime::sim {
namespace {

/// Each thread stores 16 bytes of f16 ones, which fills 2 KiB. Both operands
/// start at %s, unswizzled, and the product is left in flight.
const std::string product = R"(
  mad.lo.u32 %r8, %t, 16, %s; mov.u32 %r9, 0x3c003c00;
  st.shared.v4.u32 [%r8], {%r9, %r9, %r9, %r9};
  fence.proxy.async; bar.sync 0;
  shr.u32 %r8, %s, 4; cvt.u64.u32 %d0, %r8; or.b64 %d0, %d0, 0x1000080000;
  wgmma.fence.sync.aligned;
  wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, %d0, %d0, 0, 1, 1, 0, 0;
  wgmma.commit_group.sync.aligned;)";
const std::string awaitProduct = "wgmma.wait_group.sync.aligned 0;";
const std::string overwriteOperand = "@%first st.shared.u32 [%s], 0;";

TEST(Wgmma, ScalesAndAccumulates) {
  Bench bench;
  ASSERT_EQ(bench.run(product + R"(
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, %d0, %d0, 1, -1, -1, 0, 0;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, %d0, %d0, 0, 1, -1, 0, 0;
    wgmma.commit_group.sync.aligned;)" +
                          awaitProduct +
                          "@%first st.global.v2.u32 [%a], {%r3, %r7};",
                      threads(128)),
            "");
  EXPECT_THAT(bench.download<float>(bench.a, 2),
              testing::ElementsAre(2 * 16, -16));
}

TEST(Wgmma, OperandsAreReadUntilAWait) {
  auto inFlight = mentions("data race", "in-flight weak async-proxy read");
  expectAlways(product + awaitProduct + overwriteOperand, threads(128), "");
  expectAlways(product + "bar.sync 0;" + overwriteOperand, threads(128),
               inFlight);
  expectAlways(product + "wgmma.wait_group.sync.aligned 1;" + overwriteOperand,
               threads(128), inFlight);
  expectAlways(replaced(product, "wgmma.commit_group.sync.aligned;") +
                   awaitProduct + overwriteOperand,
               threads(128), inFlight);
}

TEST(Wgmma, AnotherWarpsWaitDoesNotCount) {
  expectAlways(
      product + "setp.lt.u32 %p0, %t, 32; @!%p0 " + awaitProduct +
          overwriteOperand,
      threads(128),
      mentions("data race", "async-proxy read by kernel 'test', PTX line 9"));
}

TEST(Wgmma, OperandsNeedAProxyFence) {
  expectAlways(replaced(product, "fence.proxy.async;") + awaitProduct,
               threads(128), mentions("missing fence.proxy.async"));
}

TEST(Wgmma, AccumulatorsAreOutOfReachUntilAWait) {
  auto early =
      mentions("accumulator is read before wgmma.wait_group", "in add.f32");
  std::string copy = "mov.b32 %r4, %r0;", use = "add.f32 %r5, %r4, %r4;";
  expectAlways(product + copy + awaitProduct + use, threads(128), "");
  expectAlways(product + copy + use, threads(128), early);
  expectAlways(product + "add.f32 %r5, %r1, %r1;", threads(128), early);
}

TEST(Wgmma, AccumulatorsNeedAFenceAfterOtherUses) {
  std::string fence = "wgmma.fence.sync.aligned;",
              use = "add.f32 %r0, %r0, %r0;";
  expectAlways(replaced(product, fence, use + fence), threads(128), "");
  expectAlways(replaced(product, fence, fence + use), threads(128),
               mentions("missing wgmma.fence"));
  expectAlways(replaced(product, fence), threads(128),
               mentions("missing wgmma.fence"));
}

TEST(Wgmma, TakesAWholeWarpgroup) {
  expectAlways(product, threads(96), mentions("not part of a whole warpgroup"));
  expectAlways(replaced(product, "bar.sync 0;",
                        "bar.sync 0; setp.ge.u32 %p0, %t, 96; @%p0 ret;") +
                   awaitProduct,
               threads(128),
               mentions("deadlock", "for the rest of its warpgroup"));
  expectAlways(replaced(product, "wgmma.mma_async", R"(setp.lt.u32 %p0, %t, 32;
    @%p0 wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, %d0, %d0, 0, 1, 1, 0, 0;
    @!%p0 wgmma.mma_async)"),
               threads(128), mentions("another warp of the warpgroup issued"));
}

TEST(Wgmma, DescriptorsAreChecked) {
  expectAlways(replaced(product, "%r8, %s, 4", "%r8, %r8, 4"), threads(128),
               mentions("disagree on a descriptor"));
  expectAlways(replaced(product, "0x1000080000", "0x1001000000"), threads(128),
               mentions("out-of-bounds"));
}

/// No compiler at hand emits these layouts, so the operand is laid out here as
/// the manual draws it: 8x8 tiles of 128 bytes, 128 apart along K and 256 along
/// N.
TEST(Wgmma, UnswizzledOperandInEitherOrder) {
  constexpr unsigned size = 16;
  for (bool transposed : {false, true}) {
    std::vector<uint16_t> tiles(size * size);
    for (unsigned k = 0; k < size; ++k)
      for (unsigned n = 0; n < size; ++n)
        tiles[n / 8 * 128 + k / 8 * 64 +
              (transposed ? k % 8 * 8 + n % 8 : n % 8 * 8 + k % 8)] =
            std::bit_cast<uint32_t>(float(k * size + n)) >> 16;
    Bench bench;
    bench.a = bench.upload(0, tiles);
    // Row 0 of the left operand, in thread 0, picks row 9 of the right.
    ASSERT_EQ(bench.run(concat(R"(
      mad.wide.u32 %d1, %t, 4, %a; ld.global.u32 %r9, [%d1];
      mad.lo.u32 %r8, %t, 4, %s; st.shared.u32 [%r8], %r9;
      fence.proxy.async; bar.sync 0;
      selp.b32 %r10, 0x3f800000, 0, %first; mov.b32 %r11, 0;
      shr.u32 %r8, %s, 4; cvt.u64.u32 %d0, %r8; or.b64 %d0, %d0, 0x1000080000;
      wgmma.fence.sync.aligned;
      wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16
          {%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}, {%r11, %r11, %r10, %r11}, %d0, 0, 1, 1, )",
                               transposed, "; wgmma.commit_group.sync.aligned;",
                               awaitProduct, R"(
      mad.wide.u32 %d1, %t, 8, %b; setp.lt.u32 %p0, %t, 4;
      @%p0 st.global.v2.u32 [%d1], {%r0, %r1}; @%p0 st.global.v2.u32 [%d1+32], {%r4, %r5};)"),
                        threads(128)),
              "");
    std::vector<float> row = bench.download<float>(bench.b, size);
    for (unsigned n = 0; n < size; ++n)
      EXPECT_EQ(row[n], 9 * size + n) << "transposed: " << transposed;
  }
}

TEST(Wgmma, NeedsItsTarget) {
  std::string ptx = replaced(kernelWith(product), "sm_90a", "sm_90");
  EXPECT_THAT(errorOf([&] { Rig().load(0, ptx, "test"); }),
              mentions("needs .target sm_90a"));
}

/// With these bounds each thread starts with 168 registers.
const std::string threeWarpgroups = ".maxntid 384 .minnctapersm 1";

std::string moveRegisters(unsigned producer, unsigned consumers) {
  return concat(
      "setp.lt.u32 %p0, %t, 128; @%p0 setmaxnreg.dec.sync.aligned.u32 ",
      producer, "; @!%p0 setmaxnreg.inc.sync.aligned.u32 ", consumers, ";");
}

TEST(SetMaxRegisters, WarpsShareWhatTheBlockHas) {
  expectAlways(moveRegisters(40, 232), threads(384), "", threeWarpgroups);
  expectAlways(moveRegisters(48, 232), threads(384),
               mentions("deadlock", "it has 168 and wants 232"),
               threeWarpgroups);
  expectAlways(moveRegisters(176, 232), threads(384),
               mentions("cannot lower 168 registers to 176"), threeWarpgroups);
}

TEST(SetMaxRegisters, DoesNothingWithoutBounds) {
  expectAlways(moveRegisters(48, 232), threads(384), "", ".maxntid 384");
}

TEST(SetMaxRegisters, CountMustBeAMultipleOf8) {
  EXPECT_THAT(errorOf([] { Bench().run(moveRegisters(44, 232)); }),
              mentions("not 44"));
}

} // namespace

} // namespace commfuse::runtime::sim
