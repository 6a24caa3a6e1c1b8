//===- Layout.h - The copies around a library call --------------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_LAYOUT_H
#define COMMFUSE_COSTMODEL_LAYOUT_H

#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// Whether the buffer of `tensor` will be dense and row-major. Only slices, and
/// views of them, can be otherwise: every other op makes a buffer of its own.
bool isContiguous(Value tensor);

struct LayoutCopy {
  enum class Cause {
    /// An operand is not contiguous.
    Strided,
    /// The parts that go to the members lie interleaved.
    Split,
    /// The parts that come from them must be interleaved. Follows the call.
    Concat
  };

  Cause cause;
  /// Read once and written once.
  double bytes;

  StringRef getName() const;
};

/// In order, for a collective or a GEMM, fused or not. CPUs and the kernels
/// over peer memory take interleaved parts `inPlace`.
SmallVector<LayoutCopy> findLayoutCopies(Operation *op, bool inPlace);

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_LAYOUT_H
