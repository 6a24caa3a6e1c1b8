//===- ScheduleTest.cpp - What a seed may choose --------------------------===//

#include "Snippet.h"

#include <set>

namespace commfuse::runtime::sim {
namespace {

/// Each participant takes a ticket, and stores `name` at that place in %a.
std::string signIn(const std::string &name) {
  return "atom.relaxed.sys.add.u32 %r0, [%b], 1; mad.wide.u32 %d0, %r0, 4, %a;"
         "st.global.u32 [%d0], " +
         name + ";";
}

/// The orders in which three participants ran, over many seeds.
std::set<std::vector<uint32_t>>
ordersOf(const std::function<void(Bench &)> &enqueue) {
  auto orderFor = [&](uint64_t seed) {
    Bench bench({.gpus = 3, .seed = seed});
    enqueue(bench);
    EXPECT_EQ(bench.finish(), "");
    return bench.download(bench.a, 3);
  };
  std::set<std::vector<uint32_t>> orders;
  for (uint64_t seed = 0; seed < 48; ++seed) {
    std::vector<uint32_t> order = orderFor(seed);
    EXPECT_EQ(order, orderFor(seed)) << "seed " << seed << " does not repeat";
    orders.insert(order);
  }
  return orders;
}

const auto allOrders = testing::SizeIs(3 * 2 * 1);

TEST(Schedule, WarpsRunInAnyOrder) {
  EXPECT_THAT(ordersOf([](Bench &bench) {
                bench.enqueue(
                    "and.b32 %r1, %t, 31; setp.ne.u32 %p0, %r1, 0; @%p0 ret;" +
                        signIn("%t"),
                    threads(96));
              }),
              allOrders);
}

TEST(Schedule, BlocksRunInAnyOrder) {
  EXPECT_THAT(ordersOf([](Bench &bench) {
                bench.enqueue(signIn("%block"), threads(1, 3));
              }),
              allOrders);
}

TEST(Schedule, RanksRunInAnyOrder) {
  EXPECT_THAT(ordersOf([](Bench &bench) {
                for (int gpu = 0; gpu < 3; ++gpu)
                  bench.enqueue(signIn(std::to_string(gpu)), {}, gpu);
              }),
              allOrders);
}

TEST(Schedule, ElectionNeedNotPickTheFirstLane) {
  std::set<uint32_t> leaders;
  for (uint64_t seed : kSeeds) {
    Bench bench({.seed = seed});
    // Two leaders, of one election or of both, would race on the store.
    ASSERT_EQ(bench.run(R"(
      elect.sync %r0|%p0, -1; @%p0 st.global.u32 [%a], 0;
      elect.sync %r0|%p0, -1; @%p0 st.global.v2.u32 [%a], {%t, %r0};)",
                        threads(32)),
              "");
    std::vector<uint32_t> stored = bench.download(bench.a, 2);
    EXPECT_EQ(stored[0], stored[1]);
    leaders.insert(stored[0]);
  }
  EXPECT_GT(leaders.size(), 1u);
}

TEST(Schedule, FreshMemoryAndRegistersArePoisoned) {
  Bench bench;
  bench.a = bench.allocate(0, 4);
  ASSERT_EQ(bench.run(R"(
    .local .b32 word;
    ld.global.u32 %r0, [%a]; ld.shared.u32 %r1, [%s]; ld.local.u32 %r2, [word];
    st.global.v4.u32 [%b], {%r0, %r1, %r2, %r3};)",
                      threads(1)),
            "");
  EXPECT_THAT(bench.download<float>(bench.b, 4),
              testing::Each(testing::IsNan()));
}

TEST(Schedule, CpAsyncLandsOnlyAtItsWait) {
  Bench bench({.checkRaces = false});
  bench.setA({7});
  ASSERT_EQ(bench.run(R"(
    st.shared.u32 [%s], 5; cp.async.ca.shared.global [%s], [%a], 4; cp.async.commit_group;
    cp.async.wait_group 1; bar.sync 0; ld.shared.u32 %r0, [%s];
    cp.async.wait_group 0; ld.shared.u32 %r1, [%s];
    st.global.v2.u32 [%b], {%r0, %r1};)",
                      threads(1)),
            "");
  EXPECT_THAT(bench.download(bench.b, 2), testing::ElementsAre(5, 7));
}

} // namespace

} // namespace commfuse::runtime::sim
