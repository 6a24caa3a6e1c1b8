//===- Chip.cpp - Ampere, and all later chips -----------------------------===//

#include "commfuse/Target/Chips.h"

using namespace mlir;
using namespace mlir::commfuse;

static TileAttr getSquareTile(MLIRContext *context, int64_t side,
                              int64_t warpsN) {
  return TileAttr::get(
      context, side, side, 32, 4, 2, warpsN, /*wgmma=*/false, /*cluster=*/1,
      /*sharesLhs=*/false, /*pingPong=*/false, /*splits=*/1, /*sums=*/false);
}

static SmallVector<TileAttr> listMmaSyncSamples(MLIRContext *context) {
  return {getSquareTile(context, 128, 2), getSquareTile(context, 64, 2)};
}

static SmallVector<TileAttr> listMmaSyncTiles(const Fusion &fusion, int64_t) {
  MLIRContext *context = fusion.products.front().getContext();
  SmallVector<TileAttr> tiles = listMmaSyncSamples(context);
  // Rows that take several accesses a chunk need registers that a warp with
  // 64 x 64 accumulators does not have.
  if (llvm::any_of(fusion.products, [](ProductAttr product) {
        return product.getK() % 8 != 0 || product.getN() % 8 != 0;
      }))
    tiles.front() = getSquareTile(context, 128, 4);
  return tiles;
}

const Chip mlir::commfuse::kSm80{
    "sm_80",          "+ptx80",          80, /*isExclusive=*/false,
    listMmaSyncTiles, listMmaSyncSamples};
