//===- Tiles.h - The generated kernels that a target can run ----*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_TILES_H
#define COMMFUSE_COSTMODEL_TILES_H

#include "commfuse/CostModel/TargetProfile.h"
#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// Empty if one kernel with `tile` can compute all of `products`.
std::string explainUnusableTile(const TargetProfile &profile,
                                ArrayRef<ProductAttr> products, TileAttr tile);

/// The tiles worth trying, with the likely best first. They are all for the
/// latest kernel that can take the op.
SmallVector<TileAttr> getTiles(const TargetProfile &profile,
                               const Fusion &fusion);

/// A few of each chip, which between them have every feature.
SmallVector<TileAttr> getSampleTiles(MLIRContext *context);

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_TILES_H
