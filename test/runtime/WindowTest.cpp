//===- WindowTest.cpp - The runtime on NCCLs and machines of all kinds ----===//

#include "TinyRanks.h"

#include "sim/doubles/NcclDouble.h"

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

namespace commfuse::runtime {
namespace {

using doubles::NcclModel;
using testing::HasSubstr;

constexpr int kWithGetters = nccl::makeVersion(2, 29, 2);

void runOn(const NcclModel &model, const std::function<void(TinyRank &)> &body,
           const char *build = "cuda") {
  doubles::defaultNcclModel = model;
  TinyRank::forEach(COMMFUSE_SIM, [&](TinyRank &rank) {
    rank.build = build;
    rank.options.simCollectives = COMMFUSE_SIM_NCCL;
    ASSERT_EQ(rank.create(), "");
    body(rank);
  });
  doubles::defaultNcclModel = {};
}

/// All ranks must turn to the libraries for one reason, and still be right.
void expectFallback(const NcclModel &model, const std::string &reason) {
  runOn(model, [&](TinyRank &rank) {
    EXPECT_THAT(commfuseGetReport(rank.handle), HasSubstr(reason));
    rank.expectRightResult();
  });
}

TEST(Window, GivesPeerMemoryWithAndWithoutGetters) {
  for (const NcclModel &model : {NcclModel{}, {.version = kWithGetters}})
    runOn(model, [](TinyRank &rank) {
      EXPECT_THAT(commfuseGetReport(rank.handle),
                  testing::Not(HasSubstr("fallback")));
    });
}

TEST(Window, FallsBackOnAnOldNccl) {
  expectFallback({.version = nccl::makeVersion(2, 27, 5)},
                 "NCCL 2.27.5 gives no pointers");
}

TEST(Window, FallsBackOnAnNcclWhoseStructsAreUnknown) {
  expectFallback({.version = nccl::makeVersion(2, 29, 1)},
                 "NCCL 2.29.1 gives no pointers");
}

TEST(Window, FallsBackWithoutSymmetricMemory) {
  expectFallback({.symmetricMemory = false}, "no symmetric memory");
  expectFallback({.version = kWithGetters, .symmetricMemory = false},
                 "no symmetric memory");
}

TEST(Window, FallsBackAcrossNodes) {
  expectFallback({.ranksPerNode = 2}, "its group is not within one node");
}

TEST(Window, AllFallBackIfOnePairLacksPeerAccess) {
  expectFallback({.version = kWithGetters, .withoutPeerAccess = {{1, 3}}},
                 "rank 1: no peer access to rank 3");
}

TEST(Window, FallsBackIfPointersLeadToTheWrongRank) {
  expectFallback({.misleadingWindows = true}, "leads elsewhere");
}

TEST(Window, FallsBackIfRegistrationFails) {
  expectFallback({.failsToRegister = true}, "cannot map a peer's memory");
}

/// `reason` is empty if there must be multicast. Peer memory must remain.
void expectMulticast(const NcclModel &model, const std::string &reason) {
  auto check = [&](TinyRank &rank) {
    auto report = nlohmann::json::parse(commfuseGetReport(rank.handle));
    EXPECT_FALSE(report.contains("fallback"));
    EXPECT_EQ(report.contains("multicast_fallback"), !reason.empty());
    EXPECT_THAT(report.value("multicast_fallback", ""), HasSubstr(reason));
  };
  runOn(model, check, "multicast");
}

TEST(Window, GivesMulticastWithAndWithoutGetters) {
  expectMulticast({}, "");
  expectMulticast({.version = kWithGetters}, "");
}

TEST(Window, DoesWithoutMulticast) {
  expectMulticast({.multicast = false}, "there is no multicast");
  expectMulticast({.version = kWithGetters, .multicast = false},
                  "NCCL has no multicast");
  expectMulticast({.version = nccl::makeVersion(2, 28, 3)}, "need NCCL 2.28.9");
}

TEST(Window, IsKeptAndThenFreedIfMulticastFailsLate) {
  doubles::NcclUsage before = doubles::getNcclUsage();
  expectMulticast({.version = kWithGetters, .failsToBindMulticast = true},
                  "cannot bind");
  doubles::NcclUsage after = doubles::getNcclUsage();
  EXPECT_EQ(after.liveWindows, before.liveWindows);
  EXPECT_EQ(after.liveAllocations, before.liveAllocations);
}

TEST(Window, TakesNoMulticastObjectUnlessAnOpWantsOne) {
  runOn({}, [](TinyRank &rank) {
    // NCCL's own collectives have one.
    EXPECT_EQ(doubles::getNcclUsage().liveMulticastObjects, 1);
    rank.barrier();
  });
}

TEST(Communicator, CallsStartNoThreadAndConnectNothing) {
  runOn({.symmetricMemory = false}, [](TinyRank &rank) {
    doubles::NcclUsage before = doubles::getNcclUsage();
    for (int batch : {1, 2, 3}) {
      rank.setBatch(batch);
      rank.expectRightResult();
    }
    EXPECT_EQ(doubles::getNcclUsage().threads, before.threads);
    EXPECT_EQ(doubles::getNcclUsage().connections, before.connections);
  });
}

TEST(Communicator, ALinkThatFailsEndsTheCallOnEveryRank) {
  // Calls 0 to 2 warm up the largest batch, the smallest, and graphs.
  runOn({.symmetricMemory = false, .failingCall = 4}, [](TinyRank &rank) {
    rank.expectRightResult();
    rank.barrier();
    EXPECT_THAT(rank.call(), HasSubstr("NCCL cannot run all_gather_gemm at "
                                       "tiny.mlir:1:1: remote error"));
  });
}

} // namespace
} // namespace commfuse::runtime
