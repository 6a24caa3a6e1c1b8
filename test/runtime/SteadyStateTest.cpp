//===- SteadyStateTest.cpp - Calls that only enqueue, and graphs ----------===//

#include "Rig.h"
#include "TinyRanks.h"

#include "core/Cache.h"
#include "core/Operands.h"
#include "sim/doubles/GraphDouble.h"

#include <gmock/gmock.h>

namespace commfuse::runtime {
namespace {

using cu::Result;

/// A capture refuses allocations and waits, so it shows that a call has none.
TEST(SteadyState, ACallFitsInTheCallersGraph) {
  TinyRank::forEach(COMMFUSE_SIM, [](TinyRank &rank) {
    rank.options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
    ASSERT_EQ(rank.create(), "");
    const cu::Driver &driver = doubles::getDriverWithGraphs();
    auto stream = static_cast<cu::Stream>(commfuseGetStream(rank.handle));
    // No call has had this batch yet.
    rank.setBatch(2);
    driver.streamBeginCapture(stream, cu::CaptureMode::ThreadLocal);
    EXPECT_EQ(
        errorOf(commfuseCall(rank.handle, "project", rank.arguments.data(), 2,
                             rank.results.data(), 1)),
        "");
    cu::Graph graph;
    ASSERT_EQ(driver.streamEndCapture(stream, &graph), Result::Success);

    float first;
    commfuseCopyToHost(rank.handle, &first, rank.results[0].data,
                       sizeof(first));
    EXPECT_EQ(first, -1);
    cu::GraphExec executable;
    driver.graphInstantiate(&executable, graph, 0);
    EXPECT_EQ(driver.graphLaunch(executable, stream), Result::Success);
    rank.expectRightValues();
    driver.graphExecDestroy(executable);
    driver.graphDestroy(graph);
  });
}

/// The simulator would report the race if a call did not follow the last.
TEST(SteadyState, CallsMoveToTheCallersStreamsInOrder) {
  TinyRank::forEach(COMMFUSE_SIM, [](TinyRank &rank) {
    rank.options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
    ASSERT_EQ(rank.create(), "");
    const cu::Driver &driver = doubles::getDriverWithGraphs();
    cu::Context context;
    driver.devicePrimaryCtxRetain(&context, rank.index);
    driver.ctxPushCurrent(context);
    cu::Stream first, second;
    ASSERT_EQ(driver.streamCreate(&first, 0), Result::Success);
    ASSERT_EQ(driver.streamCreate(&second, 0), Result::Success);
    for (cu::Stream stream : {first, second, first, second}) {
      EXPECT_EQ(errorOf(commfuseSetStream(rank.handle, stream)), "");
      EXPECT_EQ(commfuseGetStream(rank.handle), stream);
      EXPECT_EQ(
          errorOf(commfuseCall(rank.handle, "project", rank.arguments.data(), 2,
                               rank.results.data(), 1)),
          "");
    }
    EXPECT_THAT(errorOf(commfuseSetStream(rank.handle, toPointer<void>(2))),
                testing::HasSubstr("per-thread default stream"));
    rank.expectRightValues();

    driver.streamBeginCapture(first, cu::CaptureMode::ThreadLocal);
    EXPECT_EQ(errorOf(commfuseSetStream(rank.handle, first)), "");
    cu::Graph graph;
    ASSERT_EQ(driver.streamEndCapture(first, &graph), Result::Success);
    driver.graphDestroy(graph);
    driver.ctxPopCurrent(&context);
  });
}

TEST(SteadyState, AReplayKeepsItsBatchAndNeedsACapture) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    ASSERT_EQ(rank.create(), "");
    EXPECT_EQ(errorOf(commfuseReplay(rank.handle, 0)),
              "this rank has no captured call 0");
    int32_t capture;
    rank.setBatch(3);
    ASSERT_EQ(
        errorOf(commfuseCapture(rank.handle, "project", rank.arguments.data(),
                                2, rank.results.data(), 1, &capture)),
        "");
    rank.setBatch(1);
    rank.expectRightResult();
    EXPECT_EQ(errorOf(commfuseReplay(rank.handle, capture)), "");
    rank.setBatch(3);
    rank.expectRightValues();
  });
}

TEST(SteadyState, ACacheDropsWhatWentUnusedLongest) {
  Cache<char, size_t, 2> cache;
  std::string created;
  for (char key : std::string("abacab"))
    cache.get(key, [&] { return (created += key).size(); });
  EXPECT_EQ(created, "abcb");
}

/// Each test starts in a capture on `main`.
class GraphDouble : public testing::Test {
protected:
  void SetUp() override {
    rig.on(0,
           [&] { return driver.streamCreate(&side, cu::kStreamNonBlocking); });
    rig.on(0,
           [&] { return driver.eventCreate(&event, cu::kEventDisableTiming); });
    driver.streamBeginCapture(main, cu::CaptureMode::ThreadLocal);
  }

  void TearDown() override {
    end();
    driver.eventDestroy(event);
  }

  std::string explain(Result result) {
    const char *text = "";
    if (result != Result::Success)
      driver.getErrorString(result, &text);
    return text;
  }

  std::string end() {
    cu::Graph graph = nullptr;
    Result result = driver.streamEndCapture(main, &graph);
    driver.graphDestroy(graph);
    return explain(result);
  }

  void order(cu::Stream first, cu::Stream waiter) {
    driver.eventRecord(event, first);
    driver.streamWaitEvent(waiter, event, 0);
  }

  sim::Rig rig;
  const cu::Driver &driver = doubles::getDriverWithGraphs();
  cu::DevicePtr word = rig.allocate(0, 4);
  cu::Stream main = rig.streams[0], side;
  cu::Event event;
};

TEST_F(GraphDouble, RefusesWhatAllocatesOrWaits) {
  int host = 0;
  for (Result result : {driver.memAlloc(&word, 4), driver.memFree(word),
                        driver.streamQuery(main), driver.eventQuery(event),
                        driver.memcpyDtoHAsync(&host, word, 4, main),
                        driver.memcpyHtoDAsync(word, &host, 4, main)})
    EXPECT_EQ(explain(result), "that is not allowed during a capture");
}

TEST_F(GraphDouble, AllOfAForkMustRejoin) {
  order(main, side);
  order(side, main);
  driver.memsetD8Async(word, 0, 4, side);
  EXPECT_EQ(end(), "a stream has not rejoined the capture");
}

TEST_F(GraphDouble, EventsDoNotCrossItsBorder) {
  driver.eventRecord(event, side);
  EXPECT_THAT(explain(driver.streamWaitEvent(main, event, 0)),
              testing::HasSubstr("work outside it"));
  driver.eventRecord(event, main);
  EXPECT_EQ(end(), "");
  EXPECT_EQ(explain(driver.eventQuery(event)),
            "the event was recorded in a capture");
}

} // namespace
} // namespace commfuse::runtime
