//===- Reductions.h - How a GPU's threads share a reduction -----*- C++ -*-===//

#ifndef COMMFUSE_DIALECT_COMMFUSE_REDUCTIONS_H
#define COMMFUSE_DIALECT_COMMFUSE_REDUCTIONS_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::commfuse {

/// The op that folds each term into the one result, if threads can share that.
Operation *findCombiner(linalg::LinalgOp op);

/// The cost model and the kernels' generator both follow it.
struct ReductionLayout {
  static ReductionLayout of(linalg::LinalgOp op);

  /// Of one thread.
  double countTrips() const { return terms / (lanes * parts); }

  /// Of each result, at the largest batch.
  double terms = 1;
  /// A warp shares a reduction along rows, which makes accesses contiguous.
  int64_t lanes = 1;
  /// So many such warps or threads share it, and a second kernel joins them.
  int64_t parts = 1;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_DIALECT_COMMFUSE_REDUCTIONS_H
