//===- Tiles.h - The generated kernels that a target can run ----*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_TILES_H
#define COMMFUSE_COSTMODEL_TILES_H

#include "commfuse/CostModel/TargetProfile.h"
#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// Empty if one kernel with `tile` can compute all of `products`.
std::string explainUnusableTile(const TargetProfile &profile,
                                ArrayRef<ProductAttr> products, TileAttr tile);

/// The tiles worth trying, with the likely best first.
SmallVector<TileAttr> getTiles(MLIRContext *context,
                               const TargetProfile &profile,
                               ArrayRef<ProductAttr> products = {});

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_TILES_H
