//===- Chip.cpp - Hopper --------------------------------------------------===//

#include "commfuse/Target/Chips.h"

using namespace mlir;
using namespace mlir::commfuse;

/// Each has as many stages as an H100 has room for.
static SmallVector<TileAttr> listWgmmaTiles(MLIRContext *context,
                                            ArrayRef<ProductAttr>) {
  auto wgmma = [&](int64_t m, int64_t n, int64_t stages, int64_t cluster) {
    return TileAttr::get(context, m, n, 64, stages, m / 16, 1, true, cluster);
  };
  return {wgmma(128, 256, 3, 2), wgmma(128, 256, 3, 1), wgmma(128, 128, 5, 2),
          wgmma(128, 128, 5, 1), wgmma(64, 128, 8, 1)};
}

/// Adds multimem and clusters.
const Chip mlir::commfuse::kSm90{"sm_90", "+ptx82", 90, /*isExclusive=*/false,
                                 nullptr};
/// Adds wgmma.
const Chip mlir::commfuse::kSm90a{"sm_90a", "+ptx82", 90, /*isExclusive=*/true,
                                  listWgmmaTiles};
