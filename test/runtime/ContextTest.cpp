//===- ContextTest.cpp - Programs that share a connection -----------------===//

#include "TinyRanks.h"

#include "sim/doubles/BlasLtDouble.h"
#include "sim/doubles/NcclDouble.h"

#include <gmock/gmock.h>

namespace commfuse::runtime {
namespace {

using testing::HasSubstr;

/// The tiny program is right only where the libraries do its work.
void onBothDevices(const std::function<void(TinyRank &)> &body) {
  for (CommfuseDevice device : {COMMFUSE_CPU, COMMFUSE_SIM})
    TinyRank::forEach(device, [&](TinyRank &rank) {
      if (device == COMMFUSE_SIM)
        rank.options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
      body(rank);
    });
}

TEST(Context, HoldsMoreProgramsThanASwitchHasMulticastObjects) {
  constexpr int kPrograms = 130;
  doubles::NcclUsage before = doubles::getNcclUsage();
  TinyRank::forEach(COMMFUSE_SIM, [&](TinyRank &rank) {
    rank.build = "multicast";
    rank.options.simCollectives = COMMFUSE_SIM_NCCL;
    std::vector<CommfuseRank *> all;
    while (all.size() < kPrograms) {
      ASSERT_EQ(rank.createInContext(), "");
      all.push_back(std::exchange(rank.handle, nullptr));
    }
    doubles::NcclUsage now = doubles::getNcclUsage();
    // The program has two groups, of which one wants multicast.
    EXPECT_EQ(now.initializations - before.initializations, 2 * kTinyRanks);
    EXPECT_EQ(now.liveWindows - before.liveWindows, 2 * kTinyRanks);
    EXPECT_EQ(now.liveMulticastObjects, 2 + 1);
    rank.barrier();
    for (CommfuseRank *each : all)
      EXPECT_EQ(errorOf(commfuseDestroyRank(each)), "");
    rank.barrier();
    now = doubles::getNcclUsage();
    EXPECT_EQ(now.liveWindows, before.liveWindows);
    EXPECT_EQ(now.liveAllocations, before.liveAllocations);
  });
}

TEST(Context, AGraphKeepsItsMemoryWhenAnotherProgramNeedsMore) {
  doubles::NcclUsage before = doubles::getNcclUsage();
  TinyRank::forEach(COMMFUSE_SIM, [&](TinyRank &rank) {
    rank.options.simCollectives = COMMFUSE_SIM_NCCL;
    ASSERT_EQ(rank.createInContext(), "");
    CommfuseRank *first = rank.handle;
    int32_t capture;
    ASSERT_EQ(errorOf(commfuseCapture(first, "project", rank.arguments.data(),
                                      2, rank.results.data(), 1, &capture)),
              "");
    rank.build = "multicast";
    ASSERT_EQ(rank.createInContext(), "");
    EXPECT_EQ(errorOf(commfuseReplay(first, capture)), "");
    rank.barrier();
    EXPECT_EQ(errorOf(commfuseWait(first)), "");
    auto countWindows = [&] {
      rank.barrier();
      auto count = doubles::getNcclUsage().liveWindows - before.liveWindows;
      rank.barrier();
      return count / kTinyRanks;
    };
    EXPECT_EQ(countWindows(), 1 + 2);
    EXPECT_EQ(errorOf(commfuseDestroyRank(first)), "");
    EXPECT_EQ(countWindows(), 2);
  });
}

TEST(Context, OneRankMayDestroyAProgramAlone) {
  onBothDevices([](TinyRank &rank) {
    ASSERT_EQ(rank.createInContext(), "");
    rank.expectRightResult();
    if (rank.index == 2)
      EXPECT_EQ(rank.destroy(), "");
    CommfuseRank *first = rank.handle;
    ASSERT_EQ(rank.createInContext(), "");
    if (first)
      EXPECT_THAT(errorOf(commfuseWait(first)),
                  HasSubstr("destroyed on some rank"));
    EXPECT_EQ(errorOf(commfuseDestroyRank(first)), "");
    rank.expectRightResult();
  });
}

TEST(Context, NoticesCallsOfDifferentPrograms) {
  onBothDevices([](TinyRank &rank) {
    rank.options.timeoutMs = 5000;
    ASSERT_EQ(rank.createInContext(), "");
    CommfuseRank *other = rank.handle;
    ASSERT_EQ(rank.createInContext(), "");
    if (rank.index == 1)
      std::swap(other, rank.handle);
    rank.barrier();
    EXPECT_THAT(rank.call(), HasSubstr("out of step"));
    rank.barrier();
    EXPECT_THAT(errorOf(commfuseWait(other)), HasSubstr("has already failed"));
    commfuseDestroyRank(other);
  });
}

TEST(Context, AFailedLoadLeavesTheOtherProgramsRunning) {
  onBothDevices([](TinyRank &rank) {
    ASSERT_EQ(rank.createInContext(), "");
    CommfuseRank *first = rank.handle;
    if (rank.index == 3)
      rank.build = rank.build == "cpu" ? "other" : "multicast";
    EXPECT_THAT(rank.createInContext(), HasSubstr("hold different programs"));
    EXPECT_THAT(rank.createInContext(), HasSubstr("takes no more programs"));
    rank.handle = first;
    rank.expectRightResult();
    rank.barrier();
  });
}

TEST(Context, RefusesProgramsOfAnotherSizeAndOutlivesNothing) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    CommfuseRankOptions alone{.structSize = sizeof(alone)};
    EXPECT_THAT(errorOf(commfuseCreateContext(0, &alone, &rank.context)),
                HasSubstr("not 0"));
    ASSERT_EQ(errorOf(commfuseCreateContext(1, &alone, &rank.context)), "");
    EXPECT_EQ(rank.create(), "the program has 4 ranks, and the context has 1");
    commfuseDestroyContext(std::exchange(rank.context, nullptr));

    ASSERT_EQ(rank.createInContext(), "");
    EXPECT_EQ(
        errorOf(commfuseDestroyContext(std::exchange(rank.context, nullptr))),
        "");
    EXPECT_THAT(rank.call(), HasSubstr("has been destroyed"));
  });
}

TEST(Context, GemmOptionsReachTheLibrary) {
  TinyRank::forEach(COMMFUSE_SIM, [](TinyRank &rank) {
    rank.options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
    int before = doubles::tf32Products;
    ASSERT_EQ(rank.create(), "");
    rank.expectRightResult();
    EXPECT_EQ(doubles::tf32Products, before);
    EXPECT_EQ(doubles::targetedMultiprocessors, 0);
    rank.barrier();
    EXPECT_THAT(errorOf(commfuseSetGemmOptions(rank.handle, 0, -1)),
                HasSubstr("cannot reserve"));
    EXPECT_EQ(errorOf(commfuseSetGemmOptions(rank.handle, 1, 1)), "");
    rank.expectRightResult();
    rank.barrier();
    EXPECT_EQ(doubles::tf32Products, before + kTinyRanks);
    EXPECT_EQ(doubles::targetedMultiprocessors, 3);
  });
}

TEST(Context, MachinesThatDisagreeOnABatchGetAnError) {
  doubles::defaultNcclModel = {.refusesMismatches = false};
  std::atomic<int> explained = 0;
  TinyRank::forEach(COMMFUSE_SIM, [&](TinyRank &rank) {
    rank.options.simCollectives = COMMFUSE_SIM_NCCL;
    rank.options.simRanksPerNode = 2;
    ASSERT_EQ(rank.create(), "");
    for (int batch : {3, 1}) {
      rank.setBatch(batch);
      rank.expectRightResult();
    }
    rank.setBatch(rank.index < 2 ? 2 : 3);
    rank.barrier();
    std::string error = rank.call();
    // The first rank to find out aborts NCCL, which the others may hear first.
    if (error.find("has aborted") != std::string::npos)
      return;
    ++explained;
    EXPECT_THAT(error,
                HasSubstr(rank.index < 2
                              ? "batch of 2 on this rank, and of project with "
                                "a batch of 3 on another machine"
                              : "batch of 3 on this rank, and of project with "
                                "a batch of 2 on another machine"));
  });
  EXPECT_GT(explained, 0);
  doubles::defaultNcclModel = {};
}

} // namespace
} // namespace commfuse::runtime
