//===- ApiTest.cpp - The C interface, used well and badly -----------------===//

#include "TinyRanks.h"

#include <gmock/gmock.h>

namespace commfuse::runtime {
namespace {

using testing::HasSubstr;

/// `change` may spoil the options. Every rank must then fail with `message`.
void expectAllRefuse(const std::function<void(TinyRank &)> &change,
                     const std::string &message) {
  TinyRank::forEach(COMMFUSE_CPU, [&](TinyRank &rank) {
    change(rank);
    EXPECT_THAT(rank.create(), HasSubstr(message));
    EXPECT_EQ(rank.handle, nullptr);
  });
}

TEST(Api, DescribesAProgram) {
  CommfuseProgram *program;
  ASSERT_EQ(
      errorOf(commfuseOpenProgram(TINY_PROGRAM_DIR "/tiny-cuda.so", &program)),
      "");
  const CommfuseProgramInfo &info = *commfuseGetProgramInfo(program);
  EXPECT_EQ(info.device, COMMFUSE_CUDA);
  EXPECT_EQ(info.rankCount, 4);
  EXPECT_STREQ(info.source, "tiny");
  ASSERT_EQ(info.functionCount, 1);
  const CommfuseSignature &function = *info.functions[0];
  EXPECT_STREQ(function.name, "project");
  EXPECT_EQ(function.argumentCount, 2);
  ASSERT_EQ(function.resultCount, 1);
  EXPECT_EQ(function.results[0].shape[0], 12);
  EXPECT_EQ(function.maxBatch, 3);
  EXPECT_THAT(std::vector(function.argumentBatchDimensions,
                          function.argumentBatchDimensions + 2),
              testing::ElementsAre(0, -1));
  commfuseCloseProgram(program);
}

TEST(Api, RefusesNullPointers) {
  CommfuseProgram *program;
  CommfuseRank *rank;
  EXPECT_EQ(errorOf(commfuseOpenProgram(nullptr, &program)), "'path' is null");
  CommfuseRankOptions options{.structSize = sizeof(options)};
  EXPECT_EQ(errorOf(commfuseCreateRank(nullptr, &options, &rank)),
            "'program' is null");
  EXPECT_EQ(errorOf(commfuseWait(nullptr)), "'rank' is null");
  EXPECT_EQ(commfuseGetReport(nullptr), nullptr);
  EXPECT_EQ(commfuseDestroyRank(nullptr), COMMFUSE_OK);
}

TEST(Api, AcceptsTheOptionsOfAnOlderCaller) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    rank.options.structSize = offsetof(CommfuseRankOptions, timeoutMs);
    rank.options.timeoutMs = -1;
    ASSERT_EQ(rank.create(), "");
    rank.expectRightResult();
  });
}

TEST(Api, TracesOnlyBetweenStartAndFinish) {
  TinyRank::forEach(COMMFUSE_SIM, [](TinyRank &rank) {
    rank.options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
    ASSERT_EQ(rank.create(), "");
    EXPECT_EQ(commfuseFinishTrace(rank.handle), nullptr);
    EXPECT_STREQ(commfuseGetLastError(), "the rank's trace has not started");
    rank.expectRightResult();
    for (int64_t batch : {2, 3}) {
      ASSERT_EQ(errorOf(commfuseStartTrace(rank.handle)), "");
      EXPECT_EQ(errorOf(commfuseStartTrace(rank.handle)),
                "the rank's trace has already started");
      rank.setBatch(batch);
      rank.expectRightResult();
      std::string key = "\"batch\":";
      EXPECT_THAT(
          commfuseFinishTrace(rank.handle),
          testing::AllOf(HasSubstr(key + std::to_string(batch)),
                         Not(HasSubstr(key + std::to_string(batch - 1)))));
    }
    // A rank may end with its trace open.
    EXPECT_EQ(errorOf(commfuseStartTrace(rank.handle)), "");
  });
}

TEST(Api, RefusesBadOptions) {
  expectAllRefuse([](TinyRank &rank) { rank.options.structSize = 0; },
                  "structSize must be set");
  expectAllRefuse([](TinyRank &rank) { rank.options.allGather = nullptr; },
                  "needs an allGather callback");
  expectAllRefuse([](TinyRank &rank) { rank.build = "cuda"; },
                  "runs only on cuda and sim");
  expectAllRefuse(
      [](TinyRank &rank) {
        rank.options.allGather = [](auto...) { return int32_t{1}; };
      },
      "the all-gather callback failed");
}

TEST(Api, OneRanksMistakeReachesAllRanks) {
  expectAllRefuse(
      [](TinyRank &rank) { rank.options.cpuThreads = -(rank.index == 2); },
      "the option cpuThreads is -1");
}

TEST(Api, RanksMustAgree) {
  expectAllRefuse(
      [](TinyRank &rank) { rank.build = rank.index == 3 ? "other" : "cpu"; },
      "ranks 0 and 3 hold different programs");
  expectAllRefuse(
      [](TinyRank &rank) { rank.options.firstEpoch = rank.index == 1; },
      "ranks 0 and 1 differ in options");
  expectAllRefuse([](TinyRank &rank) { rank.options.rank ^= 1; },
                  "place 0 of the all-gather is held by rank 1");
}

TEST(Api, ARefusedCallDoesNoHarm) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    ASSERT_EQ(rank.create(), "");
    auto expectRefusal = [&](auto spoil, const char *message) {
      std::pair saved(rank.arguments, rank.results);
      spoil(rank.arguments[1]);
      // A call that is repeated must not pass for one that was checked.
      for (int repeat = 0; repeat < 2; ++repeat)
        EXPECT_THAT(rank.call(), HasSubstr(message));
      std::tie(rank.arguments, rank.results) = saved;
      rank.expectRightResult();
    };
    using Tensor = CommfuseTensor;
    expectRefusal([](Tensor &weight) { weight.type = COMMFUSE_I32; },
                  "argument 1 of project must be 2x1xf32, but is 2x1xi32");
    expectRefusal([](Tensor &weight) { weight.dimensionCount = 1; },
                  "but is 2xf32");
    expectRefusal([](Tensor &weight) { weight.shape = nullptr; },
                  "but is malformed");
    expectRefusal([](Tensor &weight) { weight.data = nullptr; }, "has no data");
    expectRefusal(
        [](Tensor &weight) {
          weight.data = static_cast<float *>(weight.data) + 1;
        },
        "is not aligned to 16 bytes");
    expectRefusal([&](Tensor &weight) { rank.results[0].data = weight.data; },
                  "result 0 of project overlaps argument 1");
    expectRefusal([&](Tensor &) { rank.arguments.pop_back(); },
                  "project has 2 argument(s), not 1");
    EXPECT_EQ(errorOf(commfuseCall(rank.handle, "f", nullptr, 0, nullptr, 0)),
              "the program has no function 'f'");
    EXPECT_THAT(errorOf(commfuseFree(rank.handle, &rank)),
                HasSubstr("not from commfuseAllocate"));
    rank.expectRightResult();
  });
}

TEST(Api, TakesTheBatchFromTheShapes) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    ASSERT_EQ(rank.create(), "");
    for (int batch : {0, 4, -1}) {
      rank.setBatch(batch);
      EXPECT_THAT(rank.call(),
                  HasSubstr("argument 0 of project must be (b)x2xf32 for a "
                            "batch b from 1 to 3"));
    }
    for (int batch : {2, 1, 3}) {
      rank.setBatch(batch);
      rank.expectRightResult();
    }
    const int64_t shape[] = {8, 1};
    rank.results[0].shape = shape;
    EXPECT_EQ(
        rank.call(),
        "result 0 of project must be 12x1xf32 in a batch of 3, but is 8x1xf32");
  });
}

TEST(Api, CpuRanksNoticeDifferentBatches) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    ASSERT_EQ(rank.create(), "");
    rank.setBatch(rank.index == 1 ? 3 : 2);
    EXPECT_THAT(rank.call(),
                HasSubstr(rank.index == 1
                              ? "3 on this rank, and of 2 on rank 0"
                              : "2 on this rank, and of 3 on rank 1"));
  });
}

TEST(Api, ARankThatLostAPeerHasFailedForGood) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    ASSERT_EQ(rank.create(), "");
    if (rank.index == 2)
      return;
    EXPECT_THAT(rank.call(), HasSubstr("cannot finish without rank 2"));
    EXPECT_THAT(rank.call(), HasSubstr("the rank has already failed"));
  });
}

} // namespace
} // namespace commfuse::runtime
