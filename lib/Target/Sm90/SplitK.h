//===- SplitK.h - Adds the parts of a tile's K ------------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TARGET_SM90_SPLITK_H
#define COMMFUSE_LIB_TARGET_SM90_SPLITK_H

#include "Conversion/SchedToTile/GemmTraffic.h"

namespace mlir::commfuse::kernel {

/// For the team that holds the tile's `accumulators`. True in the block that is
/// the last to have its part, and whose accumulators then become the sum of
/// all. No block waits for another.
Int addSplits(KernelBuilder &b, const GemmSpec &spec, const Tile &tile,
              Int warp, SmallVector<Value> &accumulators);

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_TARGET_SM90_SPLITK_H
