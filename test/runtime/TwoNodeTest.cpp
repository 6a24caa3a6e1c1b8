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
      {1024, 2}, {2, 2}, {4096, 2}, {2048, 2}};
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
    EXPECT_THAT(report["sim_counters"].dump(), HasSubstr("all_gather_w2"));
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
  expectProductsBeside(2, 2, "all_gather_gemm at ");
}

TEST(TwoNodes, GemmsRunWhileAnEarlierPieceIsReduced) {
  expectProductsBeside(kPieces, 2 * kPieces, "gemm_reduce_scatter at ");
}

} // namespace
} // namespace commfuse::runtime
