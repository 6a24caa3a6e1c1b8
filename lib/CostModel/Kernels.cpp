//===- Kernels.cpp - The times of kernels on one rank ---------------------===//

#include "commfuse/CostModel/Kernels.h"

using namespace mlir;
using namespace mlir::commfuse;

double mlir::commfuse::streamingUs(const TargetProfile &profile, double bytes) {
  return profile.launchUs + transferUs(bytes, profile.memoryGbPerS);
}

GemmSize GemmSize::of(ProductAttr product) {
  return {static_cast<double>(product.getM()),
          static_cast<double>(product.getN()),
          static_cast<double>(product.getK()),
          getElementBytes(product.getInputType()),
          getElementBytes(product.getResultType())};
}

static double computeUs(double m, double n, double k, double tflops) {
  return 2 * m * n * k / (tflops * 1e6);
}

/// On one multiprocessor of a chip that does `tflops` in all.
static double tileUs(const TargetProfile &profile, double m, double n, double k,
                     double tflops) {
  // Below a 128x128 tile's reuse of each loaded value, loads set the pace.
  constexpr double kFullReuse = 64;
  double pace = std::min(1.0, std::sqrt(m * n / (m + n) / kFullReuse));
  return profile.tileOverheadUs +
         computeUs(m, n, k, pace * tflops / profile.multiprocessors);
}

LibraryGemm::LibraryGemm(const TargetProfile &profile, GemmSize size,
                         int64_t margin) {
  if (size.m == 0 || size.n == 0)
    return;
  double tflops =
      profile.libraryGemmEfficiency *
      (size.inputBytes == 4 ? profile.f32Tflops : profile.tensorTflops);
  double computing = busyUs = computeUs(size.m, size.n, size.k, tflops);
  if (profile.isGpu()) {
    // The library has many tiles, and splits k where it has too few of them to
    // fill the chip.
    constexpr std::pair<double, double> kTiles[] = {
        {128, 256}, {256, 128}, {128, 192}, {192, 128}, {128, 128},
        {64, 128},  {128, 64},  {64, 64},   {16, 128},  {128, 16}};
    computing = std::numeric_limits<double>::infinity();
    for (auto [m, n] : kTiles) {
      double waves = std::ceil(size.m / m) * std::ceil(size.n / n) /
                     std::max<int64_t>(profile.multiprocessors - margin, 1);
      double splits = std::max(1.0, std::floor(1 / waves));
      double waveUs = tileUs(profile, m, n, size.k / splits, tflops);
      if (std::ceil(waves) * waveUs >= computing)
        continue;
      computing = std::ceil(waves) * waveUs;
      busyUs = waves * splits * waveUs;
    }
  }
  double loading = transferUs(size.getTrafficBytes(), profile.memoryGbPerS);
  us = profile.launchUs + std::max(computing, loading);
  overlapUs = std::min(busyUs, transferUs(size.n * size.k * size.inputBytes,
                                          profile.memoryGbPerS));
  busyUs = std::max(busyUs, loading);
}

TiledGemm::TiledGemm(const TargetProfile &profile,
                     ArrayRef<ProductAttr> products, TileAttr tile,
                     GemmKind kind, int64_t members) {
  GemmSize size = GemmSize::of(products.front());
  tileRows = tile.countTileRows(kind, members, products.front().getM());
  double tiles = 0, lhsBytes = size.m * size.k * size.inputBytes;
  double traffic = lhsBytes;
  double steps = std::ceil(size.k / tile.getK());
  for (auto [index, product] : llvm::enumerate(products)) {
    // The terms of a sum only make each tile deeper.
    if (index > 0 && kind == GemmKind::GemmReduceScatter) {
      steps += llvm::divideCeil(product.getK(), tile.getK());
      traffic += (size.m + size.n) * product.getK() * size.inputBytes;
      continue;
    }
    tiles += tileRows * llvm::divideCeil(product.getN(), tile.getN());
    traffic += GemmSize::of(product).getTrafficBytes() - lhsBytes;
  }
  if (tiles == 0)
    return;
  double multiprocessors = profile.multiprocessors;
  waves = std::ceil(tiles / multiprocessors);

  double tflops = profile.tensorTflops * profile.libraryGemmEfficiency *
                  (tile.getWgmma() ? profile.wgmmaShare : profile.mmaSyncShare);
  double computing = waves * tileUs(profile, tile.getM(), tile.getN(),
                                    steps * tile.getK(), tflops);

  // These kernels never split k, so few tiles leave the memory bus part idle.
  double loading =
      transferUs(traffic, std::min(profile.memoryGbPerS,
                                   std::min(tiles, multiprocessors) *
                                       profile.multiprocessorGbPerS));

  // A block has all of its stages but one in flight, and no more.
  double resident =
      std::max<int64_t>(1, profile.sharedMemoryBytes / tile.getSharedBytes());
  double waiting = std::ceil(waves / resident) * steps *
                   profile.memoryLatencyUs / (tile.getStages() - 1);
  us = std::max({computing, loading, waiting});
}
