//===- Shapes.cpp - Sizes and views of static shapes ----------------------===//

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;

int64_t mlir::commfuse::getElementBytes(Type elementType) {
  if (elementType.isIndex())
    return sizeof(int64_t);
  return llvm::PowerOf2Ceil(
      llvm::divideCeil(elementType.getIntOrFloatBitWidth(), 8));
}

int64_t mlir::commfuse::getSizeInBytes(ShapedType type) {
  return type.getNumElements() * getElementBytes(type.getElementType());
}

RankedTensorType mlir::commfuse::withDimSize(RankedTensorType type, int64_t dim,
                                             int64_t size) {
  SmallVector<int64_t> shape(type.getShape());
  shape[dim] = size;
  return type.clone(shape);
}

bool mlir::commfuse::hasContiguousParts(ShapedType type, int64_t dim) {
  return ShapedType::getNumElements(type.getShape().take_front(dim)) == 1;
}

Value mlir::commfuse::createReshape(OpBuilder &builder, Location loc,
                                    Value tensor, ArrayRef<int64_t> shape) {
  auto from = cast<RankedTensorType>(tensor.getType());
  RankedTensorType to = from.clone(shape);
  if (from == to)
    return tensor;
  if (auto dims = getReassociationIndicesForReshape(from, to)) {
    if (to.getRank() < from.getRank())
      return tensor::CollapseShapeOp::create(builder, loc, to, tensor, *dims);
    return tensor::ExpandShapeOp::create(builder, loc, to, tensor, *dims);
  }
  Value flat = createReshape(builder, loc, tensor, {from.getNumElements()});
  return createReshape(builder, loc, flat, shape);
}
