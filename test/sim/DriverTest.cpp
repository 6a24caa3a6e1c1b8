//===- DriverTest.cpp - What the host may rely on -------------------------===//

#include "Snippet.h"

namespace commfuse::runtime::sim {
namespace {

TEST(Driver, EventQueryDoesNotAdvanceTheMachine) {
  Bench bench;
  cu::Event event = nullptr;
  Rig::check(bench.driver.eventCreate(&event, cu::kEventDisableTiming));
  bench.enqueue("ret;");
  Rig::check(bench.driver.eventRecord(event, bench.streams[0]));
  EXPECT_EQ(bench.driver.eventQuery(event), cu::Result::NotReady);
  ASSERT_EQ(bench.finish(), "");
  EXPECT_EQ(bench.driver.eventQuery(event), cu::Result::Success);
}

TEST(Driver, QueryOfAnIdleStreamRunsEveryGpu) {
  Bench bench({.gpus = 2});
  bench.enqueue("ret;", {}, 1);
  EXPECT_EQ(bench.driver.streamQuery(bench.streams[0]), cu::Result::Success);
  EXPECT_EQ(describeWaits(), "");
  EXPECT_THAT(countersAsJson(),
              mentions(R"("kernel":"test","gpu":1,"launches":1)"));
}

TEST(Driver, OnlyTheQueriedStreamPrecedesLaterWork) {
  auto reportAfterQuerying = [](int gpu) {
    Bench bench({.gpus = 2});
    bench.enqueue("st.global.u32 [%a], 1;", {}, 1);
    Rig::check(bench.driver.streamQuery(bench.streams[gpu]));
    return bench.run("ld.global.u32 %r0, [%a];");
  };
  EXPECT_EQ(reportAfterQuerying(1), "");
  EXPECT_THAT(reportAfterQuerying(0), race);
}

TEST(Driver, CurrentGpuFollowsTheContext) {
  Rig rig({.gpus = 3});
  EXPECT_EQ(currentGpu(), -1);
  rig.on(2, [] {
    EXPECT_EQ(currentGpu(), 2);
    return cu::Result::Success;
  });
}

TEST(Driver, MemoryLivesUntilItsLastAddressIsFreed) {
  Bench bench;
  cu::DevicePtr first = bench.allocate(0, 256);
  auto place = [&](cu::DevicePtr address) {
    return errorOf([&] { Rig::check(mapAt(address, first)); });
  };
  EXPECT_EQ(place(kPlacedAddresses), "");
  EXPECT_THAT(place(kPlacedAddresses + 128), mentions("cannot place"));
  EXPECT_THAT(place(kPlacedAddresses - 4096), mentions("cannot place"));
  bench.a = kPlacedAddresses;
  EXPECT_EQ(bench.run("st.global.u32 [%a+252], 1;"), "");
  EXPECT_EQ(bench.download<int>(first + 252, 1).front(), 1);
  Rig::check(bench.driver.memFree(first));
  EXPECT_EQ(bench.run("st.global.u32 [%a+252], 2;"), "");
  Rig::check(bench.driver.memFree(kPlacedAddresses));
  EXPECT_THAT(bench.run("st.global.u32 [%a+252], 3;"),
              mentions("no live allocation"));
}

TEST(Driver, LeasesShareOneMachine) {
  Lease first = acquire({.gpus = 2});
  EXPECT_EQ(errorOf([] { acquire({.gpus = 2}); }), "");
  EXPECT_THAT(errorOf([] { acquire({.seed = 3}); }), mentions("other options"));
  EXPECT_EQ(errorOf([] { acquire({.gpus = 3}); }), "");
  int gpus = 0;
  getDriver().deviceGetCount(&gpus);
  EXPECT_EQ(gpus, 3);
  first.reset();
  EXPECT_EQ(errorOf([] { acquire({.seed = 3}); }), "");
}

TEST(Driver, RefusedCallLeavesTheMachineUsable) {
  Bench bench;
  EXPECT_THAT(errorOf([&] { bench.download(bench.a + 4, Bench::kWords); }),
              mentions("out-of-bounds copy"));
  EXPECT_THAT(errorOf([&] { bench.load(0, "\177ELF", "test"); }),
              mentions("not a cubin"));
  EXPECT_THAT(errorOf([&] { bench.load(0, kernelWith(""), "other"); }),
              mentions("no kernel 'other'"));
  EXPECT_EQ(bench.run("ret;"), "");
}

} // namespace

} // namespace commfuse::runtime::sim
