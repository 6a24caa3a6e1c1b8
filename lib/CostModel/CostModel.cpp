//===- CostModel.cpp - The times of GEMMs and collectives -----------------===//

#include "commfuse/CostModel/CostModel.h"

using namespace mlir;
using namespace mlir::commfuse;

static double transferUs(double bytes, double gbPerS) {
  return bytes / (gbPerS * 1e3);
}

static double computeUs(double m, double n, double k, double tflops) {
  return 2 * m * n * k / (tflops * 1e6);
}

/// Each operand and the result cross the memory bus at least once.
static double trafficBytes(ProductAttr product) {
  double m = product.getM(), n = product.getN(), k = product.getK();
  return (m + n) * k * getElementBytes(product.getInputType()) +
         m * n * getElementBytes(product.getResultType());
}

Fusion Fusion::of(AllGatherGemmOp op) {
  return {LaunchKind::AllGatherGemm, op.getGroups(), op.getProducts(),
          static_cast<bool>(op.getGathered())};
}

Fusion Fusion::of(GemmReduceScatterOp op) {
  return {LaunchKind::GemmReduceScatter, op.getGroups(), {op.getProduct()}};
}

double Fusion::getChunkBytes() const {
  ProductAttr product = products.front();
  double rows = static_cast<double>(product.getM()) / groups.getSize();
  if (kind == LaunchKind::AllGatherGemm)
    return rows * product.getK() * getElementBytes(product.getInputType());
  return rows * product.getN() * getElementBytes(product.getResultType());
}

bool CostModel::spansNodes(GroupsAttr groups) const {
  auto nodeOf = [&](int64_t rank) { return rank / profile.ranksPerNode; };
  return llvm::any_of(llvm::seq(groups.getNumGroups()), [&](int64_t index) {
    return !llvm::all_equal(llvm::map_range(groups.getGroup(index), nodeOf));
  });
}

double CostModel::streamingUs(double bytes) const {
  return profile.launchUs + transferUs(bytes, profile.memoryGbPerS);
}

double CostModel::libraryGemmUs(ProductAttr product) const {
  double peak =
      product.getInputType().isF32() ? profile.f32Tflops : profile.tensorTflops;
  return std::max(streamingUs(trafficBytes(product)),
                  profile.launchUs +
                      computeUs(product.getM(), product.getN(), product.getK(),
                                peak * profile.libraryGemmEfficiency));
}

double CostModel::tileUs(ProductAttr product, TileAttr tile) const {
  double m = tile.getM(), n = tile.getN();
  double k = llvm::alignTo(product.getK(), tile.getK());
  // Below a 128x128 tile's reuse of each loaded value, loads set the pace.
  constexpr double kFullReuse = 64;
  double pace = std::min(1.0, std::sqrt(m * n / (m + n) / kFullReuse));
  // The goal of the wgmma kernel, which no GPU has confirmed.
  constexpr double kShareOfLibrary = 0.95;
  double tflops = profile.tensorTflops * (tile.getWgmma() ? profile.libraryGemmEfficiency * kShareOfLibrary : profile.generatedGemmEfficiency);
  return computeUs(m, n, k, pace * tflops / profile.multiprocessors);
}

double CostModel::generatedGemmUs(ProductAttr product, TileAttr tile) const {
  double tiles = std::ceil(static_cast<double>(product.getM()) / tile.getM()) *
                 std::ceil(static_cast<double>(product.getN()) / tile.getN());
  double waves = tiles / profile.multiprocessors;
  // Idle multiprocessors take their share of the bandwidth with them.
  double bandwidth = profile.memoryGbPerS * std::clamp(waves, 1e-9, 1.0);
  return profile.launchUs +
         std::max(std::ceil(waves) * tileUs(product, tile),
                  transferUs(trafficBytes(product), bandwidth));
}

double CostModel::libraryCollectiveUs(LaunchKind kind, GroupsAttr groups,
                                      double chunkBytes) const {
  double members = groups.getSize();
  double sent = chunkBytes * (members - 1);
  // A reduce-scatter and then an all-gather, of a W-th each.
  if (kind == LaunchKind::AllReduce)
    sent *= 2 / members;
  double us =
      spansNodes(groups)
          ? profile.networkLatencyUs + transferUs(sent, profile.networkGbPerS)
          : profile.linkLatencyUs + transferUs(sent, profile.linkGbPerS);
  // CPUs first copy what they send into shared memory.
  if (!profile.isGpu())
    us += transferUs(sent, profile.memoryGbPerS);
  return us;
}

double CostModel::unfusedUs(const Fusion &fusion) const {
  LaunchKind collective = fusion.kind == LaunchKind::AllGatherGemm
                              ? LaunchKind::AllGather
                              : LaunchKind::ReduceScatter;
  double us =
      libraryCollectiveUs(collective, fusion.groups, fusion.getChunkBytes());
  for (ProductAttr product : fusion.products)
    us += libraryGemmUs(product);
  return us;
}

double CostModel::fusedUs(const Fusion &fusion, TileAttr tile) const {
  if (profile.isGpu())
    return fusion.kind == LaunchKind::AllGatherGemm
               ? allGatherGemmUs(fusion, tile)
               : gemmReduceScatterUs(fusion, tile);
  // Nothing overlaps on CPUs, but the GEMM works in shared memory, which saves
  // a copy unless the gathered value is wanted too.
  double sent = fusion.getChunkBytes() * (fusion.groups.getSize() - 1);
  return unfusedUs(fusion) -
         (fusion.returnsGathered ? 0 : transferUs(sent, profile.memoryGbPerS));
}

double CostModel::allGatherGemmUs(const Fusion &fusion, TileAttr tile) const {
  int64_t members = fusion.groups.getSize();
  ProductAttr first = fusion.products.front();
  double gemm = generatedGemmUs(first, tile);
  // Two copies a shard: its rows, and the signal.
  double shard = 2 * profile.peerCopyUs +
                 transferUs(fusion.getChunkBytes(), profile.linkGbPerS);
  // Once the last shard is in, its tiles remain.
  double tail = std::max(gemm / members, tileUs(first, tile));
  double us = profile.launchUs +
              std::max(gemm, (members - 1) * shard + profile.signalUs + tail);
  for (ProductAttr product : ArrayRef(fusion.products).drop_front())
    us += generatedGemmUs(product, tile);
  if (fusion.returnsGathered)
    us += streamingUs(2 * members * fusion.getChunkBytes());
  return us;
}

double CostModel::gemmReduceScatterUs(const Fusion &fusion,
                                      TileAttr tile) const {
  int64_t members = fusion.groups.getSize();
  ProductAttr product = fusion.products.front();
  double chunk = fusion.getChunkBytes();
  // The links start once the first tiles are done.
  double sending = profile.launchUs + tileUs(product, tile) +
                   transferUs(chunk * (members - 1), profile.linkGbPerS);
  return std::max(generatedGemmUs(product, tile), sending) + profile.signalUs +
         streamingUs(chunk * (members + 1));
}
