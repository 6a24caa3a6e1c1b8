//===- ScalarTrace.cpp - One element's way through linalg ops -------------===//

#include "ScalarTrace.h"

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace mlir::commfuse;

/// For a loop of one trip.
static constexpr int kNoAxis = -1;

static ArrayRef<int64_t> getShapeIfAny(Value value) {
  auto type = dyn_cast<ShapedType>(value.getType());
  return type ? type.getShape() : ArrayRef<int64_t>();
}

static SmallVector<int64_t> getSqueezedShape(Value tensor) {
  return llvm::filter_to_vector(getShapeIfAny(tensor),
                                [](int64_t size) { return size != 1; });
}

static Value skipUnitReshapes(Value tensor) {
  for (Operation *op;
       isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
           op = tensor.getDefiningOp()) &&
       getSqueezedShape(op->getOperand(0)) == getSqueezedShape(tensor);)
    tensor = op->getOperand(0);
  return tensor;
}

Element mlir::commfuse::getGeneralElement(Value tensor) {
  Element element{tensor};
  for (auto [dim, size] : llvm::enumerate(getShapeIfAny(tensor)))
    if (size != 1)
      element.axes.push_back(dim);
  return element;
}

/// The loop along each dimension of `operand` that is not of size 1.
static FailureOr<SmallVector<unsigned>> getLoops(linalg::LinalgOp op,
                                                 OpOperand *operand) {
  SmallVector<unsigned> loops;
  for (auto [size, index] :
       llvm::zip(getShapeIfAny(operand->get()),
                 op.getMatchingIndexingMap(operand).getResults())) {
    if (size == 1)
      continue;
    auto loop = dyn_cast<AffineDimExpr>(index);
    if (!loop)
      return failure();
    loops.push_back(loop.getPosition());
  }
  return loops;
}

/// Computing in f32 instead then only rounds less often.
static bool isCastWithinF32(Operation *op) {
  auto truncation = dyn_cast_if_present<arith::TruncFOp>(op);
  if (truncation ? truncation.getRoundingmode().has_value()
                 : !isa_and_present<arith::ExtFOp>(op))
    return false;
  return llvm::all_of(
      ArrayRef{op->getOperand(0).getType(), op->getResult(0).getType()},
      isMultiplied);
}

Scalar::Scalar(Value scalar, SmallVector<int> loopAxes)
    : value(scalar), loopAxes(std::move(loopAxes)) {
  while (isCastWithinF32(getOp()))
    value = getOp()->getOperand(0);
}

Scalar Scalar::enter(Element element, std::optional<int> summed) {
  auto op = element.tensor ? element.tensor.getDefiningOp<linalg::LinalgOp>()
                           : nullptr;
  if (!op || op.getNumReductionLoops() != (summed ? 1 : 0))
    return {};
  unsigned result = cast<OpResult>(element.tensor).getResultNumber();
  FailureOr<SmallVector<unsigned>> loops =
      getLoops(op, op.getDpsInitOperand(result));
  if (failed(loops))
    return {};
  SmallVector<int> axes(op.getNumLoops(), kNoAxis);
  for (auto [loop, axis] : llvm::zip_equal(*loops, element.axes))
    axes[loop] = axis;
  SmallVector<unsigned> reductions;
  op.getReductionDims(reductions);
  for (unsigned loop : reductions)
    axes[loop] = *summed;
  return {op.getBlock()->getTerminator()->getOperand(result), axes};
}

Scalar Scalar::of(Element element) {
  return enter(std::move(element), std::nullopt);
}

Scalar Scalar::termOf(Element element, int summed) {
  Scalar sum = enter(element, summed);
  if (!isa_and_present<arith::AddFOp>(sum.getOp()))
    return {};
  auto op = element.tensor.getDefiningOp<linalg::LinalgOp>();
  OpOperand *init = op.getTiedOpOperand(cast<OpResult>(element.tensor));
  Value start = skipUnitReshapes(init->get());
  if (!matchPattern(start, m_AnyZeroFloat()) &&
      of(getGeneralElement(start)).getConstant() != 0.0)
    return {};
  for (unsigned side : {0, 1})
    if (sum.getOp()->getOperand(side) == op.getMatchingBlockArgument(init))
      return sum.getOperand(1 - side);
  return {};
}

Element Scalar::read() const {
  auto argument = dyn_cast_if_present<BlockArgument>(value);
  auto op = argument
                ? dyn_cast<linalg::LinalgOp>(argument.getOwner()->getParentOp())
                : nullptr;
  if (!op || argument.getArgNumber() >= op.getNumDpsInputs())
    return {};
  OpOperand *input = op.getDpsInputOperand(argument.getArgNumber());
  FailureOr<SmallVector<unsigned>> loops = getLoops(op, input);
  if (failed(loops))
    return {};
  return {skipUnitReshapes(input->get()),
          llvm::map_to_vector(*loops,
                              [&](unsigned loop) { return loopAxes[loop]; })};
}

Scalar Scalar::resolve() const {
  Scalar scalar = *this;
  while (Scalar earlier = of(scalar.read()))
    scalar = earlier;
  return scalar;
}

Element Scalar::getSource() const {
  Element source = read();
  for (Element earlier; (earlier = of(source).read()).tensor;)
    source = earlier;
  return source;
}

std::optional<double> Scalar::getConstant() const {
  Scalar last = resolve();
  Value source = last.read().tensor ? last.read().tensor : last.value;
  APFloat real(0.0);
  APInt whole;
  if (source && matchPattern(source, m_ConstantFloat(&real)))
    return real.convertToDouble();
  if (source && matchPattern(source, m_ConstantInt(&whole)))
    return whole.getSExtValue();
  return std::nullopt;
}

Scalar Scalar::getOperand(unsigned index) const {
  return {getOp()->getOperand(index), loopAxes};
}
