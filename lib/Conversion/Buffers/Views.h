//===- Views.h - What is known of a buffer's address ------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_BUFFERS_VIEWS_H
#define COMMFUSE_LIB_CONVERSION_BUFFERS_VIEWS_H

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/MemRef/Utils/MemRefUtils.h"

namespace mlir::commfuse {

/// The buffer that `view` is a slice, reshape or cast of, or null. A place in
/// an arena counts as a buffer of its own.
inline Value getViewedBuffer(Value view) {
  Operation *op = view.getDefiningOp();
  return isa_and_present<memref::SubViewOp, memref::ExpandShapeOp,
                         memref::CollapseShapeOp, memref::CastOp>(op)
             ? op->getOperand(0)
             : nullptr;
}

inline bool isDense(Value buffer) {
  return memref::isStaticShapeAndContiguousRowMajor(
      cast<MemRefType>(buffer.getType()));
}

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_BUFFERS_VIEWS_H
