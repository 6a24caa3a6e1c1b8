//===- LinalgMatchers.cpp - What a linalg op computes ---------------------===//

#include "commfuse/Dialect/LinalgMatchers.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace {
/// An input of an all-parallel op, as one scalar of its body reads it.
struct Read {
  Value tensor;
  /// From the result's indices to the tensor's.
  AffineMap map;

  Value ifIdentity() const {
    return tensor && map.isIdentity() ? tensor : nullptr;
  }
  Value ifRow() const {
    return tensor && map.getNumResults() == 1 && map.isMinorIdentity()
               ? tensor
               : nullptr;
  }
};
} // namespace

/// The scalar that makes each element of `value`.
static Value getYieldedScalar(Value value) {
  auto op = value.getDefiningOp<linalg::LinalgOp>();
  if (!op || op->getNumResults() != 1 || op.getNumReductionLoops() != 0 ||
      !op.getIndexingMapsArray().back().isPermutation())
    return nullptr;
  return op.getBlock()->getTerminator()->getOperand(0);
}

template <typename OpTy>
static OpTy getYieldedOp(Value value) {
  Value scalar = getYieldedScalar(value);
  return scalar ? scalar.getDefiningOp<OpTy>() : OpTy();
}

/// What `scalar`, in the body of the op that makes `value`, is an element of.
static Read getRead(Value value, Value scalar) {
  auto op = value.getDefiningOp<linalg::LinalgOp>();
  auto argument = dyn_cast_if_present<BlockArgument>(scalar);
  if (!argument || argument.getOwner() != op.getBlock() ||
      argument.getArgNumber() >= op.getNumDpsInputs())
    return {};
  OpOperand *input = op.getDpsInputOperand(argument.getArgNumber());
  if (!isa<RankedTensorType>(input->get().getType()))
    return {};
  AffineMap toLoops = inversePermutation(op.getIndexingMapsArray().back());
  return {input->get(), op.getMatchingIndexingMap(input).compose(toLoops)};
}

static Value skipExtension(Value scalar) {
  auto extension = scalar ? scalar.getDefiningOp<arith::ExtFOp>() : nullptr;
  return extension ? extension.getIn() : scalar;
}

Operation *mlir::commfuse::getOnlyUser(Value value) {
  if (value.use_empty() || !llvm::all_equal(value.getUsers()))
    return nullptr;
  return *value.user_begin();
}

Value mlir::commfuse::matchTranspose(Value value) {
  Read read = getRead(value, getYieldedScalar(value));
  AffineMap swap = AffineMap::getPermutationMap(ArrayRef<unsigned>{1, 0},
                                                value.getContext());
  return read.map == swap ? read.tensor : nullptr;
}

Value mlir::commfuse::matchExtension(Value value) {
  auto extension = getYieldedOp<arith::ExtFOp>(value);
  return extension ? getRead(value, extension.getIn()).ifIdentity() : nullptr;
}

Value mlir::commfuse::matchTruncation(Value value) {
  auto truncation = getYieldedOp<arith::TruncFOp>(value);
  if (!truncation || truncation.getRoundingmode())
    return nullptr;
  return getRead(value, truncation.getIn()).ifIdentity();
}

Value mlir::commfuse::matchRepeatedRow(Value value) {
  Read read = getRead(value, skipExtension(getYieldedScalar(value)));
  if (Value whole = read.ifIdentity())
    return matchRepeatedRow(whole);
  return read.ifRow();
}

Value mlir::commfuse::matchRowAddition(Operation *op, Value matrix) {
  if (op->getNumResults() != 1)
    return nullptr;
  Value sum = op->getResult(0);
  auto add = getYieldedOp<arith::AddFOp>(sum);
  if (!add)
    return nullptr;
  for (int side : {0, 1}) {
    if (getRead(sum, add->getOperand(side)).ifIdentity() != matrix)
      continue;
    Read other = getRead(sum, skipExtension(add->getOperand(1 - side)));
    if (Value whole = other.ifIdentity())
      return matchRepeatedRow(whole);
    return other.ifRow();
  }
  return nullptr;
}

/// Short, and without a call, as it is repeated for every accumulator.
static bool suitsEpilogue(Operation &op) {
  if (llvm::any_of(op.getResultTypes(), llvm::IsaPred<Float64Type>))
    return false;
  return isa<linalg::YieldOp, math::AbsFOp, math::ErfOp, math::ExpOp,
             math::FmaOp, math::LogOp, math::Log1pOp, math::TanhOp>(op) ||
         (isa<arith::ArithDialect>(op.getDialect()) && !isa<arith::RemFOp>(op));
}

Operation *mlir::commfuse::matchEpilogue(Value product) {
  constexpr size_t kMostOps = 32;
  auto op = dyn_cast_if_present<linalg::LinalgOp>(getOnlyUser(product));
  if (!op || op->getBlock() != product.getParentBlock() ||
      op->getNumResults() != 1 || op.getNumReductionLoops() != 0 ||
      !isa<Float32Type, BFloat16Type, Float16Type>(
          getElementTypeOrSelf(op->getResult(0))) ||
      op.getBlock()->getOperations().size() > kMostOps)
    return nullptr;
  for (OpOperand &operand : op->getOpOperands())
    if (!op.getMatchingIndexingMap(&operand).isIdentity() ||
        (operand.get() != product && op.payloadUsesValueFromOperand(&operand)))
      return nullptr;
  auto isAtHand = [&](Value scalar) {
    return scalar.getParentBlock() == op.getBlock() ||
           scalar.getDefiningOp<arith::ConstantOp>();
  };
  for (Operation &scalar : *op.getBlock())
    if (!suitsEpilogue(scalar) || !llvm::all_of(scalar.getOperands(), isAtHand))
      return nullptr;
  return op;
}
