//===- CallersCommunicatorTest.cpp - The caller's NCCL or MPI -------------===//

#include "TinyRanks.h"

#include "devices/cuda/Gpu.h"
#include "sim/Simulator.h"
#include "sim/doubles/NcclDouble.h"

#include <gmock/gmock.h>

namespace commfuse::runtime {
namespace {

using testing::HasSubstr;

TEST(CallersCommunicator, ConnectsTheRanksAndStaysTheCallers) {
  sim::Lease lease = sim::acquire({.gpus = kTinyRanks});
  const nccl::Api &api = doubles::startNccl({});
  nccl::UniqueId id;
  api.getUniqueId(&id);
  TinyRank::forEach(COMMFUSE_SIM, [&](TinyRank &rank) {
    nccl::Comm comm = nullptr;
    auto settle = [&] {
      nccl::Result state = nccl::Result::InProgress;
      while (state == nccl::Result::InProgress)
        api.commGetAsyncError(comm, &state);
      EXPECT_EQ(state, nccl::Result::Success);
    };
    cuda::Gpu gpu(sim::getDriver(), rank.index);
    nccl::Config config{.blocking = 0};
    api.commInit(&comm, kTinyRanks, id, rank.index, &config);
    settle();

    rank.options.ncclComm = comm;
    EXPECT_THAT(rank.create(), HasSubstr("set only one of"));
    rank.options.allGather = nullptr;
    rank.options.rank = 0;
    rank.options.simCollectives = COMMFUSE_SIM_NCCL_NO_WINDOWS;
    ASSERT_EQ(rank.create(), "");
    rank.expectRightResult();
    EXPECT_EQ(rank.destroy(), "");

    api.commFinalize(comm);
    settle();
    EXPECT_EQ(api.commDestroy(comm), nccl::Result::Success);
  });
}

TEST(CallersCommunicator, MustSuitTheProcessAndTheDevice) {
  TinyRank::forEach(COMMFUSE_CPU, [](TinyRank &rank) {
    rank.options.allGather = nullptr;
    rank.options.mpiComm = &rank;
    EXPECT_EQ(rank.create(), "this process has no MPI library");
    rank.options.mpiComm = nullptr;
    rank.options.ncclComm = &rank;
    EXPECT_THAT(rank.create(), HasSubstr("cannot connect cpu ranks"));
  });
}

} // namespace
} // namespace commfuse::runtime
