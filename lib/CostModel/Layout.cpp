//===- Layout.cpp - The copies around a library call ----------------------===//

#include "commfuse/CostModel/Layout.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::commfuse;

/// Whether `slice` takes one run of elements from a contiguous source: whole
/// inner dimensions, any range of the next, and one index of the others.
static bool takesOneRun(tensor::ExtractSliceOp slice) {
  bool isInnerWhole = true;
  for (auto [offset, size, stride, whole] : llvm::reverse(llvm::zip_equal(
           slice.getStaticOffsets(), slice.getStaticSizes(),
           slice.getStaticStrides(), slice.getSourceType().getShape()))) {
    if (size != 1 && (stride != 1 || !isInnerWhole))
      return false;
    isInnerWhole &= size == whole && offset == 0;
    if (ShapedType::isDynamic(size))
      isInnerWhole &= findBound(slice) == findBound(slice.getSource());
  }
  return true;
}

bool mlir::commfuse::isContiguous(Value tensor) {
  while (Operation *view = tensor.getDefiningOp()) {
    if (auto slice = dyn_cast<tensor::ExtractSliceOp>(view)) {
      if (!takesOneRun(slice))
        return false;
    } else if (!isa<tensor::ExpandShapeOp, tensor::CollapseShapeOp,
                    tensor::CastOp>(view)) {
      break;
    }
    tensor = view->getOperand(0);
  }
  return true;
}

StringRef LayoutCopy::getName() const {
  constexpr StringRef kNames[] = {"strided input", "split", "concat"};
  return kNames[llvm::to_underlying(cause)];
}

SmallVector<LayoutCopy> mlir::commfuse::findLayoutCopies(Operation *op,
                                                         bool inPlace) {
  using Cause = LayoutCopy::Cause;
  SmallVector<LayoutCopy> copies;
  auto collective = dyn_cast<CollectiveOpInterface>(op);
  if (collective && collective.getGroups().getSize() == 1)
    return copies;
  auto add = [&](Cause cause, Value tensor) {
    if (double bytes = getSizeInBytes(tensor))
      copies.push_back({cause, bytes});
  };
  auto addUnlessApart = [&](Cause cause, Value tensor, int64_t dim) {
    if (!inPlace &&
        !hasContiguousParts(cast<ShapedType>(tensor.getType()), dim))
      add(cause, tensor);
  };
  for (Value operand : op->getOperands())
    if (!isContiguous(operand))
      add(Cause::Strided, operand);
  if (auto plain = dyn_cast<PlainCollectiveOpInterface>(op)) {
    if (std::optional<int64_t> axis = plain.getSplitAxis())
      addUnlessApart(Cause::Split, plain.getInput(), *axis);
    if (std::optional<int64_t> axis = plain.getConcatAxis())
      addUnlessApart(Cause::Concat, plain.getResult(), *axis);
  }
  return copies;
}
