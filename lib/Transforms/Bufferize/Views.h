//===- Views.h - What is known of a buffer's address ------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_VIEWS_H
#define COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_VIEWS_H

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"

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
  auto type = cast<MemRefType>(buffer.getType());
  if (type.getLayout().isIdentity())
    return true;
  SmallVector<int64_t> strides = type.getStridesAndOffset().first;
  int64_t dense = 1;
  for (auto [size, stride] :
       llvm::reverse(llvm::zip(type.getShape(), strides))) {
    if (size != 1 && (stride != dense || ShapedType::isDynamic(stride)))
      return false;
    dense = multiplySizes(dense, size);
  }
  return true;
}

/// As kernels need their operands.
inline bool isAligned(Value buffer) {
  auto type = cast<MemRefType>(buffer.getType());
  auto isAlignedStep = [&](int64_t elements) {
    return ShapedType::isStatic(elements) &&
           elements * getElementBytes(type.getElementType()) %
                   abi::kTensorAlignment ==
               0;
  };
  if (isAlignedStep(type.getStridesAndOffset().second))
    return true;
  if (auto slice = buffer.getDefiningOp<memref::SubViewOp>())
    for (auto [offset, stride] :
         llvm::zip_equal(slice.getStaticOffsets(),
                         slice.getSourceType().getStridesAndOffset().first))
      if (offset != 0 && !isAlignedStep(stride))
        return false;
  Value source = getViewedBuffer(buffer);
  return source && isAligned(source);
}

/// Whether `buffer` is a whole temporary, which has one place on all ranks and
/// is padded to whole vectors.
inline bool isInScratch(Value buffer) {
  while (getViewedBuffer(buffer) && !buffer.getDefiningOp<memref::SubViewOp>())
    buffer = getViewedBuffer(buffer);
  auto view = buffer.getDefiningOp<memref::ViewOp>();
  auto arena = view ? dyn_cast<BlockArgument>(view.getSource()) : nullptr;
  return arena &&
         arena.getArgNumber() + 2 == arena.getOwner()->getNumArguments();
}

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_VIEWS_H
