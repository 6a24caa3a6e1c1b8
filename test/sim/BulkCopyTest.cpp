//===- BulkCopyTest.cpp - TMA copies and the async proxy ------------------===//

#include "Snippet.h"

namespace commfuse::runtime::sim {
namespace {

/// 32 bytes from %a to %s+128, and 32 more, on the mbarrier at %s.
const std::string twoLoads = initMBarrier("%s", 1) + R"(
  mbarrier.arrive.expect_tx.shared.b64 _, [%s], 64;
  cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s+128], [%a], 32, [%s];
  cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s+160], [%a+32], 32, [%s];)";
const std::string readBoth =
    "ld.shared.u32 %r0, [%s+128]; ld.shared.u32 %r1, [%s+160];";

TEST(BulkCopy, LoadIsInFlightUntilItsPhaseIsAwaited) {
  expectAlways(twoLoads + awaitPhase("%s") + readBoth, threads(1), "");
  expectAlways(twoLoads + "bar.sync 0;" + readBoth, threads(1),
               mentions("data race", "in-flight weak async-proxy write"));
  expectAlways(twoLoads + "st.global.u32 [%a], 1;", threads(1),
               mentions("data race", "in-flight weak async-proxy read"));
  expectAlways(twoLoads + "mbarrier.try_wait.parity.shared.b64 %p0, [%s], 0;" +
                   readBoth,
               threads(1), race);
}

TEST(BulkCopy, LoadLandsLateEvenWithoutTheRaceCheck) {
  Bench bench({.checkRaces = false});
  bench.setA(countUp(16));
  ASSERT_EQ(
      bench.run(
          twoLoads + "ld.shared.u32 %r0, [%s+132];" + awaitPhase("%s") +
              "ld.shared.u32 %r1, [%s+132]; st.global.v2.u32 [%b], {%r0, %r1};",
          threads(1)),
      "");
  EXPECT_THAT(bench.download(bench.b, 2), testing::ElementsAre(0xffffffff, 1));
}

TEST(BulkCopy, ByteCountMustMatch) {
  std::string body = twoLoads + awaitPhase("%s") + readBoth;
  expectAlways(replaced(body, "[%s], 64", "[%s], 32"), threads(1), race);
  expectAlways(replaced(body, "[%s], 64", "[%s], 80"), threads(1),
               mentions("deadlock", "0 of 1 arrivals and 16 bytes"));
}

TEST(BulkCopy, SharedMemoryMustOutliveTheCopy) {
  expectAlways(twoLoads, threads(1),
               mentions("the block exits while a copy is in flight"));
  expectAlways(twoLoads + "mbarrier.inval.shared.b64 [%s];", threads(1),
               mentions("invalidation while a copy is in flight"));
  expectAlways("cp.async.bulk.global.shared::cta.bulk_group [%a], [%s], 16;",
               threads(1),
               mentions("exits while its bulk copy reads shared memory"));
}

TEST(BulkCopy, SizeAndAddressesAreMultiplesOf16) {
  expectAlways(replaced(twoLoads, "[%a], 32", "[%a], 24"), threads(1),
               mentions("multiple of 16 bytes, not 24"));
  expectAlways(replaced(twoLoads, "[%a]", "[%a+8]"), threads(1),
               mentions("misaligned"));
  expectAlways(replaced(twoLoads, "[%a]", "[%a+4080]"), threads(1),
               mentions("out-of-bounds"));
}

const std::string fencedStore = R"(
  st.shared.u32 [%s], 7;
  fence.proxy.async.shared::cta;
  cp.async.bulk.global.shared::cta.bulk_group [%a], [%s], 16;
  cp.async.bulk.commit_group;
  cp.async.bulk.wait_group 0;)";

TEST(BulkCopy, StoreNeedsAProxyFence) {
  auto missing = mentions("missing fence.proxy.async",
                          "earlier: weak write by kernel 'test', PTX line 4",
                          "async-proxy read by kernel 'test', PTX line 6");
  expectAlways(fencedStore, threads(1), "");
  expectAlways(replaced(fencedStore, "fence.proxy.async.shared::cta;"),
               threads(1), missing);
  expectAlways(replaced(fencedStore, "async.shared::cta", "async.global"),
               threads(1), missing);
}

TEST(BulkCopy, FlagMustFollowTheWritesOfAStore) {
  auto report = [](const std::string &store) {
    return [=](uint64_t seed) {
      Bench bench({.gpus = 2, .seed = seed});
      bench.enqueue(store + "st.release.sys.u32 [%b], 1;", threads(1), 1);
      return bench.run(
          spinOn("%b") +
          "ld.global.u32 %r0, [%a]; setp.ne.u32 %p0, %r0, 7; @%p0 trap;");
    };
  };
  expectAlways(report(fencedStore), "");
  expectAlways(report(replaced(fencedStore, "wait_group", "wait_group.read")),
               race);
}

TEST(BulkCopy, LoadOfAPeersDataNeedsAFenceAfterTheFlag) {
  auto report = [](const std::string &await) {
    return [=](uint64_t seed) {
      Bench bench({.gpus = 2, .seed = seed});
      bench.enqueue("st.global.u32 [%a], 7; st.release.sys.u32 [%b], 1;", {},
                    1);
      return bench.run(await + twoLoads + awaitPhase("%s"), threads(1));
    };
  };
  std::string fence = "fence.proxy.async.global;";
  expectAlways(report(spinOn("%b") + fence), "");
  expectAlways(report(fence + spinOn("%b")),
               mentions("missing fence.proxy.async"));
}

/// Boxes of 4 rows of 16 bytes.
Tiling tilingOf(cu::DevicePtr address) {
  return {address, 4, 0, 2, {4, 4}, {16, 16}};
}

const std::string boxLoad = initMBarrier("%s", 1) + R"(
  fence.proxy.tensormap::generic.acquire.sys [%c], 128;
  mbarrier.arrive.expect_tx.shared.b64 _, [%s], 64;
  cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
      [%s+128], [%c, {4, 2}], [%s];)" +
                            awaitPhase("%s");

/// %c points to a tensor map of %a.
std::string runWithMap(Bench &bench, const std::string &body) {
  cu::TensorMap map = bench.encode(tilingOf(bench.a));
  bench.c = bench.upload(0, &map, sizeof(map));
  return bench.run(body, threads(1));
}

std::string runWithMap(const std::string &body) {
  Bench bench;
  return runWithMap(bench, body);
}

TEST(TensorMap, InGlobalMemoryItNeedsItsOwnFence) {
  Bench bench;
  bench.setA(countUp(256));
  ASSERT_EQ(
      runWithMap(bench,
                 boxLoad +
                     "ld.shared.u32 %r0, [%s+148]; st.global.u32 [%b], %r0;"),
      "");
  EXPECT_EQ(bench.download(bench.b, 1)[0], (2 + 1) * 16 + (4 + 1u));
  EXPECT_THAT(runWithMap(bench, replaced(boxLoad, "sys [%c]", "sys [%b]")),
              mentions("missing fence.proxy.tensormap"));
}

TEST(TensorMap, MisuseIsReported) {
  EXPECT_THAT(runWithMap(replaced(boxLoad, "[%c, {", "[%b, {")),
              mentions("not that of a tensor map"));
  EXPECT_THAT(runWithMap(replaced(boxLoad, "{4, 2}", "{3, 2}")),
              mentions("misaligned", "element 3"));
  EXPECT_THAT(runWithMap(replaced(boxLoad, "%s+128", "%s+64")),
              mentions("not a multiple of 128"));
  EXPECT_THAT(runWithMap(replaced(boxLoad, "%s+128", "%s+4096")),
              mentions("out-of-bounds"));
  EXPECT_THAT(runWithMap(replaced(replaced(boxLoad, "2d", "1d"), "4, 2", "4")),
              mentions("has 2 dimensions, not 1"));
  EXPECT_THAT(runWithMap(boxLoad + "cp.async.bulk.tensor.2d.global.shared::cta."
                                   "bulk_group [%c, {0, -1}], [%s+128];"),
              mentions("negative coordinate"));
}

TEST(TensorMap, DriverLimitsAreEnforced) {
  Bench bench;
  auto errorAfter = [&](void (*change)(Tiling &)) {
    Tiling tiling = tilingOf(bench.a);
    change(tiling);
    return errorOf([&] { bench.encode(tiling); });
  };
  EXPECT_EQ(errorAfter([](Tiling &) {}), "");
  EXPECT_THAT(errorAfter([](Tiling &t) { t.address += 8; }),
              mentions("address"));
  EXPECT_THAT(errorAfter([](Tiling &t) { t.rank = 0; }), mentions("rank"));
  EXPECT_THAT(errorAfter([](Tiling &t) { t.dims[1] = 0; }),
              mentions("dimension 1 must"));
  EXPECT_THAT(errorAfter([](Tiling &t) { t.dims[0] = 6; }),
              mentions("stride", "not 24"));
  EXPECT_THAT(errorAfter([](Tiling &t) { t.box[1] = 257; }),
              mentions("not 257"));
  EXPECT_THAT(errorAfter([](Tiling &t) { t.box[0] = 3; }),
              mentions("16 bytes, not 12"));
  EXPECT_THAT(errorAfter([](Tiling &t) { t.swizzleBytes = 32; }),
              mentions("not simulated"));
  EXPECT_THAT(errorAfter([](Tiling &t) {
                t.swizzleBytes = 32;
                t.box[0] = 16;
              }),
              mentions("exceeds the 32-byte swizzle"));
}

} // namespace

} // namespace commfuse::runtime::sim
