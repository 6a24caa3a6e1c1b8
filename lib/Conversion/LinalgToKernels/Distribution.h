//===- Distribution.h - How threads share a linalg op -----------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_DISTRIBUTION_H
#define COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_DISTRIBUTION_H

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace mlir::commfuse {

/// For an op on buffers whose parallel loops come first. At most one of the two
/// numbers is above 1.
struct Distribution {
  static Distribution choose(linalg::GenericOp op);

  /// Replaces `op` by the share of `thread`. `sizes` are its parallel loops'.
  void lower(RewriterBase &rewriter, linalg::GenericOp op,
             ArrayRef<OpFoldResult> sizes, Value thread) const;

  /// Neighbours along the last loop, which make accesses wide.
  int64_t pointsPerThread = 1;
  /// A warp shares a reduction along rows, which makes accesses contiguous.
  int64_t threadsPerPoint = 1;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_DISTRIBUTION_H
