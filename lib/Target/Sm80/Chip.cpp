//===- Chip.cpp - Ampere, and all later chips -----------------------------===//

#include "commfuse/Target/Chips.h"

using namespace mlir;
using namespace mlir::commfuse;

static SmallVector<TileAttr> listMmaSyncTiles(MLIRContext *context,
                                              ArrayRef<ProductAttr> products) {
  auto square = [&](int64_t side, int64_t warpsN) {
    return TileAttr::get(context, side, side, 32, 4, 2, warpsN, false, 1);
  };
  // Rows that take several accesses a chunk need registers that a warp with
  // 64 x 64 accumulators does not have.
  bool isLoose = llvm::any_of(products, [](ProductAttr product) {
    return product.getK() % 8 != 0 || product.getN() % 8 != 0;
  });
  return {square(128, isLoose ? 4 : 2), square(64, 2)};
}

const Chip mlir::commfuse::kSm80{"sm_80", "+ptx80", 80, /*isExclusive=*/false,
                                 listMmaSyncTiles};
