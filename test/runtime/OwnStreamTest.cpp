//===- OwnStreamTest.cpp - Callers that wait only for their own stream ----===//

#include "TinyRanks.h"

#include "core/Backoff.h"
#include "core/Operands.h"
#include "sim/doubles/GraphDouble.h"

#include <cstring>
#include <gmock/gmock.h>

namespace commfuse::runtime {
namespace {

using cu::Result;
using testing::HasSubstr;

/// One of two ranks of calls.mlir.
class Caller {
public:
  struct Meeting {
    std::barrier<> barrier{2};
    std::array<const void *, 2> offers;
  };

  Caller(Meeting &meeting, int index) : index(index), meeting(meeting) {}
  ~Caller() {
    barrier();
    driver.graphExecDestroy(graph);
    commfuseDestroyRank(rank);
  }

  void create(const char *path, CommfuseRankOptions options, const char *name) {
    options.rank = index;
    options.allGatherContext = this;
    options.allGather = [](void *self, const void *own, void *all,
                           size_t bytes) {
      Caller &caller = *static_cast<Caller *>(self);
      caller.meeting.offers[caller.index] = own;
      caller.barrier();
      for (int peer : {0, 1})
        std::memcpy(static_cast<char *>(all) + peer * bytes,
                    caller.meeting.offers[peer], bytes);
      caller.barrier();
      return 0;
    };
    CommfuseProgram *opened;
    ASSERT_EQ(errorOf(commfuseOpenProgram(path, &opened)), "");
    program.reset(opened);
    ASSERT_EQ(errorOf(commfuseCreateRank(opened, &options, &rank)), "");
    bind(name);
  }

  void bind(const char *name) {
    const CommfuseProgramInfo &info = *commfuseGetProgramInfo(program.get());
    tensors.clear();
    for (const auto *each : std::span(info.functions, info.functionCount))
      if (std::string_view(name) == each->name)
        function = each;
    for (auto list : {std::span(function->arguments, function->argumentCount),
                      std::span(function->results, function->resultCount)}) {
      for (CommfuseTensor tensor : list) {
        std::array<char, 1024> zeros{};
        commfuseAllocate(rank, zeros.size(), &tensor.data);
        commfuseCopyToDevice(rank, tensor.data, zeros.data(), zeros.size());
        tensors.push_back(tensor);
      }
    }
    barrier();
  }

  enum Way { Call, Replay, OwnGraph };

  void prepare(Way chosen) {
    way = chosen;
    if (way == Replay)
      ASSERT_EQ(errorOf(commfuseCapture(rank, function->name, tensors.data(),
                                        function->argumentCount,
                                        &tensors[function->argumentCount],
                                        function->resultCount, &capture)),
                "");
    if (way != OwnGraph)
      return;
    driver.streamBeginCapture(stream(), cu::CaptureMode::ThreadLocal);
    ASSERT_EQ(call(), "");
    cu::Graph captured;
    ASSERT_EQ(driver.streamEndCapture(stream(), &captured), Result::Success);
    driver.graphInstantiate(&graph, captured, 0);
    driver.graphDestroy(captured);
  }

  std::string call() {
    return errorOf(commfuseCall(
        rank, function->name, tensors.data(), function->argumentCount,
        &tensors[function->argumentCount], function->resultCount));
  }

  std::string enqueue() {
    if (way == OwnGraph)
      return driver.graphLaunch(graph, stream()) == Result::Success
                 ? ""
                 : "no launch";
    return way == Call ? call() : errorOf(commfuseReplay(rank, capture));
  }

  /// As cuStreamSynchronize, but not for ever.
  Result synchronize() {
    Result result;
    for (Backoff backoff;
         (result = driver.streamQuery(stream())) == Result::NotReady &&
         backoff.elapsed() < std::chrono::seconds(30);)
      backoff.pause();
    return result;
  }

  /// Both ranks make one sound round. Then rank 1's GPU stalls, while its host
  /// goes on. Returns what rank 0's wait for its stream gives.
  Result stallSecondGpu() {
    EXPECT_EQ(enqueue(), "");
    EXPECT_EQ(synchronize(), Result::Success);
    barrier();
    auto stall = std::make_shared<sim::HostTask>("a stall", 2);
    if (index == 1)
      sim::enqueueTaskPart(stream(), stall);
    EXPECT_EQ(enqueue(), "");
    barrier();
    Result result = index == 0 ? synchronize() : Result::NotReady;
    barrier();
    sim::cancelTask(stall);
    return index == 0 ? result : synchronize();
  }

  /// Both ranks capture two functions whose ops are alike, and each launches
  /// another. Returns the rank's error.
  std::string launchDifferentGraphs() {
    cu::GraphExec first = graph;
    bind("largest");
    prepare(OwnGraph);
    EXPECT_EQ(driver.graphLaunch(index == 0 ? first : graph, stream()),
              Result::Success);
    barrier();
    EXPECT_EQ(synchronize(), Result::LaunchFailed);
    driver.graphExecDestroy(first);
    return errorOf(commfuseWait(rank));
  }

  void barrier() { meeting.barrier.arrive_and_wait(); }
  cu::Stream stream() const {
    return static_cast<cu::Stream>(commfuseGetStream(rank));
  }

  const int index;
  CommfuseRank *rank = nullptr;
  std::vector<CommfuseTensor> tensors;

private:
  Meeting &meeting;
  const cu::Driver &driver = doubles::getDriverWithGraphs();
  std::unique_ptr<CommfuseProgram, void (*)(CommfuseProgram *)> program{
      nullptr, commfuseCloseProgram};
  const CommfuseSignature *function = nullptr;
  Way way = Call;
  int32_t capture = 0;
  cu::GraphExec graph = nullptr;
};

class OwnStream : public testing::Test {
protected:
  void run(const char *function, Caller::Way way,
           const std::function<void(Caller &)> &body) {
    Caller::Meeting meeting;
    std::array<std::jthread, 2> threads;
    for (int index : {0, 1})
      threads[index] = std::jthread([&, index] {
        Caller caller(meeting, index);
        caller.create(TINY_PROGRAM_DIR "/tiny-calls.so", options, function);
        caller.prepare(way);
        body(caller);
      });
  }

  CommfuseRankOptions options{.structSize = sizeof(options),
                              .device = COMMFUSE_SIM,
                              .timeoutMs = 300,
                              .simCollectives = COMMFUSE_SIM_NCCL};
};

TEST_F(OwnStream, WithoutATrapTheNextCallOrReplayFails) {
  options.trapOnTimeout = -1;
  for (const char *function : {"mlp", "sum", "exchange"})
    for (Caller::Way way : {Caller::Call, Caller::Replay})
      run(function, way, [](Caller &caller) {
        caller.stallSecondGpu();
        EXPECT_THAT(caller.enqueue(),
                    HasSubstr("timed out after 300 ms, waiting for rank 1"));
        float result = 7;
        EXPECT_NE(commfuseCopyToHost(caller.rank, &result,
                                     caller.tensors.back().data,
                                     sizeof(result)),
                  COMMFUSE_OK);
        EXPECT_EQ(result, 7);
      });
}

TEST_F(OwnStream, ATimeOutFailsItsOwnWait) {
  run("mlp", Caller::Call, [](Caller &caller) {
    EXPECT_EQ(caller.stallSecondGpu(), Result::LaunchFailed);
    if (caller.index == 0)
      EXPECT_THAT(caller.call(),
                  HasSubstr("timed out after 300 ms, waiting for rank 1"));
  });
}

TEST_F(OwnStream, ATimeOutInItsOwnGraphFailsItsWait) {
  run("sum", Caller::OwnGraph, [](Caller &caller) {
    EXPECT_EQ(caller.stallSecondGpu(), Result::LaunchFailed);
  });
}

TEST_F(OwnStream, TheWatchdogEndsAStallInNccl) {
  options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
  options.trapOnTimeout = -1;
  for (Caller::Way way : {Caller::Call, Caller::Replay})
    run("sum", way, [](Caller &caller) {
      EXPECT_EQ(caller.stallSecondGpu(), Result::Success);
      if (caller.index == 0)
        EXPECT_THAT(caller.enqueue(), HasSubstr("in NCCL, waiting for rank 1"));
    });
  options.trapOnTimeout = 0;
  run("sum", Caller::Call, [](Caller &caller) {
    EXPECT_EQ(caller.stallSecondGpu(), Result::LaunchFailed);
  });
}

TEST_F(OwnStream, TheWatchdogEndsAStallInNcclInItsOwnGraph) {
  options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
  run("sum", Caller::OwnGraph, [](Caller &caller) {
    EXPECT_EQ(caller.stallSecondGpu(), Result::LaunchFailed);
  });
}

TEST_F(OwnStream, APauseBetweenLaunchesOfItsOwnGraphIsNoStall) {
  options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
  options.timeoutMs = 1;
  run("sum", Caller::OwnGraph, [](Caller &caller) {
    for (int pause : {1300, 0}) {
      EXPECT_EQ(caller.enqueue(), "");
      caller.barrier();
      EXPECT_EQ(caller.synchronize(), Result::Success);
      std::this_thread::sleep_for(Milliseconds(pause));
      caller.barrier();
    }
  });
}

TEST_F(OwnStream, TheCallersOwnLongWorkIsNoStall) {
  options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
  options.timeoutMs = 1;
  run("sum", Caller::Call, [](Caller &caller) {
    auto work = std::make_shared<sim::HostTask>("long work", 2);
    sim::enqueueTaskPart(caller.stream(), work);
    EXPECT_EQ(caller.enqueue(), "");
    for (Backoff backoff; backoff.elapsed() < Milliseconds(1300);
         backoff.pause())
      sim::getDriver().streamQuery(caller.stream());
    caller.barrier();
    sim::cancelTask(work);
    caller.barrier();
    EXPECT_EQ(errorOf(commfuseWait(caller.rank)), "");
  });
}

void spoilCounts(Caller &caller) {
  int64_t counts[] = {1, -caller.index};
  commfuseCopyToDevice(caller.rank, caller.tensors[1].data, counts,
                       sizeof(counts));
  caller.barrier();
}

TEST_F(OwnStream, AfterBadCountsTheNextCallOrReplayFails) {
  for (Caller::Way way : {Caller::Call, Caller::Replay})
    run("exchange", way, [](Caller &caller) {
      spoilCounts(caller);
      EXPECT_EQ(caller.enqueue(), "");
      caller.barrier();
      EXPECT_EQ(caller.synchronize(), Result::Success);
      EXPECT_THAT(caller.enqueue(),
                  HasSubstr("has a negative count on rank 1"));
    });
}

TEST_F(OwnStream, AfterBadCountsItsOwnGraphFailsTheNextTime) {
  run("exchange", Caller::OwnGraph, [](Caller &caller) {
    spoilCounts(caller);
    for (Result expected : {Result::Success, Result::LaunchFailed}) {
      EXPECT_EQ(caller.enqueue(), "");
      caller.barrier();
      EXPECT_EQ(caller.synchronize(), expected);
      caller.barrier();
    }
  });
}

/// A host learns of it at whichever call it has reached.
TEST_F(OwnStream, ARankThatIsAheadStillLearnsOfBadInputAndKeepsItsMemory) {
  options.timeoutMs = 60'000;
  run("exchange", Caller::Call, [](Caller &caller) {
    spoilCounts(caller);
    for (int call = 0; call < 1 + 2 * caller.index; ++call)
      EXPECT_EQ(caller.enqueue(), "");
    caller.barrier();
    EXPECT_THAT(errorOf(commfuseWait(caller.rank)),
                testing::EndsWith("has a negative count on rank 1"));
    int64_t first = 0;
    EXPECT_EQ(errorOf(commfuseCopyToHost(
                  caller.rank, &first, caller.tensors[1].data, sizeof(first))),
              "");
    EXPECT_EQ(first, 1);
  });
}

TEST_F(OwnStream, RanksThatLaunchDifferentOnesFail) {
  options.timeoutMs = 60'000;
  for (auto collectives : {COMMFUSE_SIM_NCCL, COMMFUSE_SIM_NCCL_NO_WINDOWS}) {
    options.simCollectives = collectives;
    std::array<std::string, 2> errors;
    run("sum", Caller::OwnGraph, [&](Caller &caller) {
      errors[caller.index] = caller.launchDifferentGraphs();
    });
    // The first trap ends the whole simulated machine.
    EXPECT_THAT(errors, testing::Contains(HasSubstr("out of step")));
  }
}

} // namespace
} // namespace commfuse::runtime
