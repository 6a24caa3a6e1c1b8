//===- TwoNodeTest.cpp - Simulated GPUs on two nodes ----------------------===//

#include "TinyRanks.h"

#include "devices/cuda/Gpu.h"
#include "sim/Simulator.h"
#include "sim/doubles/BlasLtDouble.h"
#include "sim/doubles/NcclDouble.h"

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

namespace commfuse::runtime {
namespace {

using testing::HasSubstr;

/// Both fused ops have this many, in the warm-up and in each call.
constexpr int kPieces = 4;

void enqueueLayer(TinyRank &rank) {
  static constexpr int64_t kShapes[][2] = {
      {1024, 2}, {2, 2}, {4096, 2}, {1024, 2}};
  std::vector<CommfuseTensor> tensors;
  for (const auto &shape : kShapes) {
    std::vector<float> ones(shape[0] * shape[1], 1);
    size_t bytes = ones.size() * sizeof(float);
    void *data = nullptr;
    ASSERT_EQ(errorOf(commfuseAllocate(rank.handle, bytes, &data)), "");
    ASSERT_EQ(
        errorOf(commfuseCopyToDevice(rank.handle, data, ones.data(), bytes)),
        "");
    tensors.push_back({data, COMMFUSE_F32, 2, shape});
  }
  rank.barrier();
  doubles::computedProducts = 0;
  rank.barrier();
  ASSERT_EQ(errorOf(commfuseCall(rank.handle, "layer", tensors.data(), 2,
                                 &tensors[2], 2)),
            "");
  rank.barrier();
}

void runLayer(std::optional<int> stallingCall,
              const std::function<void(TinyRank &)> &then) {
  doubles::defaultNcclModel = {.ranksPerNode = 2, .stallingCall = stallingCall};
  TinyRank::forEach(COMMFUSE_SIM, [&](TinyRank &rank) {
    rank.build = "nodes";
    rank.options.simCollectives = COMMFUSE_SIM_NCCL;
    rank.options.timeoutMs = stallingCall ? 1 : 0;
    ASSERT_EQ(rank.create(), "");
    enqueueLayer(rank);
    then(rank);
  });
  doubles::defaultNcclModel = {};
}

TEST(TwoNodes, GroupsWithinANodeKeepTheirKernels) {
  runLayer(std::nullopt, [](TinyRank &rank) {
    ASSERT_EQ(errorOf(commfuseWait(rank.handle)), "");
    rank.barrier();
    auto report = nlohmann::json::parse(commfuseGetReport(rank.handle));
    EXPECT_EQ(report["fallback"], "rank 0: its group is not within one node");
    EXPECT_EQ(report["fused_pieces"], 2 * kPieces);
    EXPECT_THAT(report["sim_counters"].dump(), HasSubstr("idle"));
  });
}

/// Holds up one of the layer's collectives, and counts the GEMMs that still
/// run.
void expectProductsBeside(int collective, int products, const std::string &op) {
  // The warm-up ends with one more, for graphs.
  runLayer(2 * kPieces + 1 + collective, [&](TinyRank &rank) {
    {
      cuda::Gpu gpu(sim::getDriver(), rank.index);
      EXPECT_EQ(gpu.driver.streamQuery(
                    static_cast<cu::Stream>(commfuseGetStream(rank.handle))),
                cu::Result::NotReady);
    }
    rank.barrier();
    EXPECT_EQ(doubles::computedProducts, kTinyRanks * products);
    rank.barrier();
    std::string error = errorOf(commfuseWait(rank.handle));
    EXPECT_THAT(error, HasSubstr(op));
    EXPECT_THAT(error, HasSubstr(rank.index == 3 ? "or rank 2" : "or rank 3"));
  });
}

TEST(TwoNodes, GemmsRunWhileALaterPieceIsGathered) {
  expectProductsBeside(2, 2, "all_gather_gemm at nodes.mlir:1:1");
}

TEST(TwoNodes, GemmsRunWhileAnEarlierPieceIsReduced) {
  expectProductsBeside(kPieces, 2 * kPieces,
                       "gemm_reduce_scatter at nodes.mlir:2:1");
}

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
