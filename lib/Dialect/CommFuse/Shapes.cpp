//===- Shapes.cpp - Sizes and views ---------------------------------------===//

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

int64_t mlir::commfuse::getElementBytes(Type elementType) {
  if (auto complex = dyn_cast<ComplexType>(elementType))
    return 2 * getElementBytes(complex.getElementType());
  if (auto vector = dyn_cast<VectorType>(elementType))
    return getSizeInBytes(vector);
  // An index. The types of other dialects are priced as a word too.
  if (!elementType.isIntOrFloat())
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

int64_t mlir::commfuse::multiplySizes(int64_t a, int64_t b) {
  return ShapedType::isDynamic(a) || ShapedType::isDynamic(b)
             ? ShapedType::kDynamic
             : a * b;
}

int64_t mlir::commfuse::countElements(ArrayRef<int64_t> shape) {
  return llvm::accumulate(shape, int64_t{1}, multiplySizes);
}

int64_t mlir::commfuse::divideSize(int64_t size, int64_t parts) {
  return ShapedType::isDynamic(size) ? size : size / parts;
}

bool mlir::commfuse::hasContiguousParts(ShapedType type, int64_t dim) {
  return countElements(type.getShape().take_front(dim)) == 1;
}

Value mlir::commfuse::createReshape(OpBuilder &builder, Location loc,
                                    Value tensor, ArrayRef<int64_t> shape) {
  auto from = cast<RankedTensorType>(tensor.getType());
  RankedTensorType to = from.clone(shape);
  if (from == to)
    return tensor;
  // Upstream finds no reassociation for these, not even to a vector.
  if (countElements(shape) == 0)
    return tensor::EmptyOp::create(builder, loc, to, ValueRange());
  if (auto dims = getReassociationIndicesForReshape(from, to)) {
    if (to.getRank() < from.getRank())
      return tensor::CollapseShapeOp::create(builder, loc, to, tensor, *dims);
    return tensor::ExpandShapeOp::create(builder, loc, to, tensor, *dims);
  }
  Value flat =
      createReshape(builder, loc, tensor, {countElements(from.getShape())});
  return createReshape(builder, loc, flat, shape);
}

Value mlir::commfuse::createTranspose(OpBuilder &builder, Location loc,
                                      Value tensor, ArrayRef<int64_t> order) {
  auto type = cast<RankedTensorType>(tensor.getType());
  Value init = createEmpty(builder, loc,
                           type.clone(applyPermutation(type.getShape(), order)),
                           getLargestType(tensor).getNumElements());
  return linalg::TransposeOp::create(builder, loc, tensor, init, order)
      ->getResult(0);
}
