//===- SeeThroughViews.h ----------------------------------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_NORMALIZE_SEETHROUGHVIEWS_H
#define COMMFUSE_LIB_TRANSFORMS_NORMALIZE_SEETHROUGHVIEWS_H

#include "mlir/IR/Operation.h"

namespace mlir::commfuse {

/// What the pass of that name does, for the passes that leave new views.
LogicalResult seeThroughViews(Operation *root);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_NORMALIZE_SEETHROUGHVIEWS_H
