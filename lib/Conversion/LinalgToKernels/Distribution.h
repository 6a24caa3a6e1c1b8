//===- Distribution.h - How threads share a linalg op -----------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_DISTRIBUTION_H
#define COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_DISTRIBUTION_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

namespace mlir::commfuse {

/// For an op on buffers whose parallel loops come first.
struct Distribution {
  static Distribution choose(linalg::GenericOp op);
  /// For a second copy of an op that has `parts`.
  Distribution forJoining() const;

  /// Replaces `op` by the share of `thread`. `sizes` are its loops'.
  void lower(RewriterBase &rewriter, linalg::GenericOp op,
             ArrayRef<OpFoldResult> sizes, Value thread) const;

  /// Neighbours along the last loop, which make accesses wide.
  int64_t pointsPerThread = 1;

  /// Whether a reduction's accumulators stay in registers. The rest is for
  /// that.
  bool accumulates = false;
  /// As ReductionLayout has them.
  int64_t lanes = 1, parts = 1;
  /// If not 0, it reduces that many partial results, and not the op's terms.
  int64_t joined = 0;
  /// Holds the parts of each result side by side.
  memref::GlobalOp partials;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_DISTRIBUTION_H
