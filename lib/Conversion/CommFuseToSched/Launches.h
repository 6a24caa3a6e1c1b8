//===- Launches.h - Shared by the lowerings to launches ---------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_COMMFUSETOSCHED_LAUNCHES_H
#define COMMFUSE_LIB_CONVERSION_COMMFUSETOSCHED_LAUNCHES_H

#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// A launch with the results of `op`, and its groups and chunk if it has any.
LaunchOp createLaunch(OpBuilder &builder, Operation *op, LaunchKind kind,
                      ValueRange inputs);

void populateAllReduceLowering(RewritePatternSet &patterns, bool forGpu);

/// Also lowers the starts that hold only tables. Returns how many tokens they
/// have taken.
int64_t lowerTableOps(Operation *root, bool forGpu);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_COMMFUSETOSCHED_LAUNCHES_H
