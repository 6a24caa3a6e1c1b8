//===- CounterTest.cpp - Sectors, links and bank conflicts ----------------===//

#include "Snippet.h"

#include "core/Error.h"

#include <nlohmann/json.hpp>
#include <numeric>

namespace commfuse::runtime::sim {
namespace {

using Json = nlohmann::json;

Json countersOf(const std::string &kernel, int gpu) {
  for (const Json &row : Json::parse(countersAsJson()))
    if (row["kernel"] == kernel && row["gpu"] == gpu)
      return row;
  ADD_FAILURE() << "no counters for " << kernel;
  return {};
}

/// One warp runs `body`, with %d0 and %r8 at `stride` bytes a lane from %a and
/// %s.
Json countWarp(unsigned stride, const std::string &body) {
  Bench bench;
  EXPECT_EQ(
      bench.run(concat("mad.wide.u32 %d0, %t, ", stride,
                       ", %a; mad.lo.u32 %r8, %t, ", stride, ", %s;\n", body),
                threads(32)),
      "");
  return countersOf("test", 0);
}

TEST(Counter, SectorsFollowCoalescing) {
  std::string load = "ld.global.u32 %r0, [%d0];";
  EXPECT_EQ(countWarp(0, load)["global_load_sectors"], 1);
  EXPECT_EQ(countWarp(4, load)["global_load_sectors"], 32 * 4 / 32);
  EXPECT_EQ(countWarp(4, "ld.global.u32 %r0, [%d0+4];")["global_load_sectors"],
            5);
  EXPECT_EQ(countWarp(64, load)["global_load_sectors"], 32);
  Json stores = countWarp(8, "st.global.u32 [%d0], 1;");
  EXPECT_EQ(stores["global_store_sectors"], 32 * 8 / 32);
  EXPECT_EQ(stores["global_store_bytes"], 32 * 4);
}

TEST(Counter, BankConflictsFollowTheStride) {
  // A stride of s words puts gcd(s, 32) lanes on each bank that is used.
  for (unsigned words : {1, 2, 3, 8, 12, 32})
    EXPECT_EQ(countWarp(4 * words,
                        "ld.shared.u32 %r0, [%r8];")["shared_bank_conflicts"],
              std::gcd(words, 32u) - 1)
        << "stride " << words;
  EXPECT_EQ(countWarp(0, "ld.shared.u32 %r0, [%r8];")["shared_bank_conflicts"],
            0);
}

TEST(Counter, ConflictsAreListedByLine) {
  // Rows 128 bytes apart share their banks, until they are swizzled.
  Json counters =
      countWarp(128, R"(ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r8];
    and.b32 %r1, %t, 7; mad.lo.u32 %r8, %r1, 16, %r8;
    ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0, %r1, %r2, %r3}, [%r8];)");
  Json site = {{"line", kBodyLine + 1},
               {"opcode", "ldmatrix.sync.aligned.m8n8.x1.shared.b16"},
               {"conflicts", 8 - 1}};
  EXPECT_EQ(counters["bank_conflict_sites"], Json::array({site}));
  EXPECT_EQ(counters["shared_wavefronts"], 8 + 4);
}

Json link(int from, int to, int bytes) {
  return {{"from", from}, {"to", to}, {"bytes", bytes}};
}

TEST(Counter, LinksCountKernelsAndCopies) {
  Bench bench({.gpus = 3});
  bench.c = bench.allocate(2, 256);
  bench.enqueue(initMBarrier("%s", 1) + R"(
    ld.global.u64 %d0, [%a]; st.global.u32 [%c], 1; ld.acquire.sys.u32 %r0, [%b];
    mbarrier.arrive.expect_tx.shared.b64 _, [%s], 64;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%s+128], [%a], 64, [%s];)" +
                    awaitPhase("%s"),
                threads(1), 1);
  Rig::check(
      bench.driver.memcpyAsync(bench.c + 128, bench.a, 100, bench.streams[0]));
  ASSERT_EQ(bench.finish(), "");
  EXPECT_EQ(countersOf("test", 1)["links"],
            Json::array({link(0, 1, 8 + 64), link(1, 2, 4)}));
  EXPECT_EQ(countersOf("memcpy", 0)["links"], Json::array({link(0, 2, 100)}));
}

} // namespace

} // namespace commfuse::runtime::sim
