//===- Tiles.cpp - The generated kernels that a target can run ------------===//

#include "commfuse/CostModel/Tiles.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::commfuse;

std::string mlir::commfuse::explainUnusableTile(const TargetProfile &profile,
                                                ArrayRef<ProductAttr> products,
                                                TileAttr tile) {
  if (tile.getWgmma() && profile.arch != "sm_90")
    return llvm::formatv("wgmma needs sm_90, and {0} is {1}", profile.name,
                         profile.arch);
  if (tile.getWgmma() &&
      !llvm::all_of(products, std::mem_fn(&ProductAttr::suitsTma)))
    return "TMA needs the operands' rows to be multiples of 16 bytes";
  if (tile.getWgmma() && !llvm::all_of(products, [&](ProductAttr product) {
        return tile.canLoad(product);
      }))
    return "a weight that is not transposed needs a tile whose n is a multiple "
           "of 64";
  if (tile.getSharedBytes() > profile.sharedMemoryBytes)
    return llvm::formatv("the tile needs more than the {0} bytes of shared "
                         "memory on {1}",
                         profile.sharedMemoryBytes, profile.name);
  return "";
}

SmallVector<TileAttr> mlir::commfuse::getTiles(MLIRContext *context,
                                               const TargetProfile &profile,
                                               ArrayRef<ProductAttr> products) {
  auto wgmma = [&](int64_t m, int64_t n, int64_t stages, int64_t cluster) {
    return TileAttr::get(context, m, n, 64, stages, m / 16, 1, true, cluster);
  };
  auto mmaSync = [&](int64_t side, int64_t warpsN) {
    return TileAttr::get(context, side, side, 32, 4, 2, warpsN, false, 1);
  };
  // Rows that take several accesses a chunk need registers that a warp with
  // 64 x 64 sums does not have.
  bool isLoose = llvm::any_of(products, [](ProductAttr product) {
    return product.getK() % 8 != 0 || product.getN() % 8 != 0;
  });
  // Each wgmma tile has as many stages as an H100 has room for.
  SmallVector<TileAttr> tiles = {
      wgmma(128, 256, 3, 2), wgmma(128, 256, 3, 1),
      wgmma(128, 128, 5, 2), wgmma(128, 128, 5, 1),
      wgmma(64, 128, 8, 1),  mmaSync(128, isLoose ? 4 : 2),
      mmaSync(64, 2)};
  llvm::erase_if(tiles, [&](TileAttr tile) {
    return !explainUnusableTile(profile, products, tile).empty();
  });
  return tiles;
}
