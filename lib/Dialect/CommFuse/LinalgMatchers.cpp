//===- LinalgMatchers.cpp - What a linalg op computes ---------------------===//

#include "commfuse/Dialect/CommFuse/LinalgMatchers.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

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
  /// If each row of the result is one of the tensor's.
  Value ifRows() const {
    if (!tensor || map.getNumResults() == 0 || map.getNumDims() == 0)
      return nullptr;
    unsigned last = map.getNumDims() - 1;
    bool keepsRows =
        map.getResults().back() == getAffineDimExpr(last, map.getContext()) &&
        !map.dropResult(map.getNumResults() - 1).isFunctionOfDim(last);
    return keepsRows ? tensor : nullptr;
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

bool mlir::commfuse::isReshape(Operation *op) {
  return isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op);
}

Value mlir::commfuse::skipReshapes(Value value) {
  while (isReshape(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

Value mlir::commfuse::matchPermutation(Value value, AffineMap &map) {
  Read read = getRead(value, getYieldedScalar(value));
  map = read.map;
  return read.tensor && map.isPermutation() ? read.tensor : nullptr;
}

std::pair<Value, Value> mlir::commfuse::matchAddition(Value value) {
  auto add = getYieldedOp<arith::AddFOp>(value);
  if (!add)
    return {};
  Value lhs = getRead(value, add.getLhs()).ifIdentity();
  Value rhs = getRead(value, add.getRhs()).ifIdentity();
  return lhs && rhs ? std::pair(lhs, rhs) : std::pair<Value, Value>();
}

Value mlir::commfuse::matchTranspose(Value value) {
  AffineMap map;
  Value source = matchPermutation(value, map);
  return source && map.getNumDims() == 2 && !map.isIdentity() ? source
                                                              : nullptr;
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

static ArrayRef<int64_t> getShape(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getShape();
}

static bool isOneRow(Value tensor) {
  return llvm::all_of(getShape(tensor).drop_back(),
                      [](int64_t size) { return size == 1; });
}

Value mlir::commfuse::matchRepeatedRow(Value value) {
  // One row of a matrix that has no more is no sign of a bias.
  bool repeats = !isOneRow(value);
  while (getShape(value).size() > 1 && !(repeats && isOneRow(value))) {
    Value source =
        isReshape(value.getDefiningOp())
            ? value.getDefiningOp()->getOperand(0)
            : getRead(value, skipExtension(getYieldedScalar(value))).ifRows();
    if (!source || getShape(source).empty() ||
        getShape(source).back() != getShape(value).back())
      return nullptr;
    value = source;
  }
  return value;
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
    Value rows = other.ifRows();
    if (!rows)
      return nullptr;
    return !other.ifIdentity() && isOneRow(rows) ? rows
                                                 : matchRepeatedRow(rows);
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

SmallVector<Value> mlir::commfuse::getEpilogueOperands(Value product,
                                                       Operation *epilogue) {
  SetVector<Value> operands;
  for (OpOperand &operand : epilogue->getOpOperands())
    if (operand.get() != product &&
        cast<linalg::LinalgOp>(epilogue).payloadUsesValueFromOperand(&operand))
      operands.insert(operand.get());
  return llvm::to_vector(operands);
}

Operation *mlir::commfuse::findAbsorbedUser(Value result) {
  Operation *op = result.getDefiningOp();
  auto gather = dyn_cast_if_present<AllGatherGemmOp>(op);
  bool isProduct =
      gather ? result != gather.getGathered() : isa_and_present<GemmOp>(op);
  if (!isProduct || !getFusionPlan(op).absorbsEpilogues())
    return nullptr;
  Operation *gate = findAbsorbedGate(op);
  return gate ? gate : matchEpilogue(result);
}

Operation *mlir::commfuse::findAbsorbedGate(Operation *op) {
  auto gather = dyn_cast<AllGatherGemmOp>(op);
  if (!gather || gather.getWeights().size() != 2)
    return nullptr;
  SmallVector<ProductAttr> shapes = gather.getProducts();
  return getFusionPlan(op).absorbsEpilogues() &&
                 gather.getTileAttr().canPair(shapes.front())
             ? matchGate(op->getResults().take_front(2), shapes)
             : nullptr;
}

/// The only user of `product`, if a kernel could apply it to each element.
static Operation *matchElementwiseUser(Value product) {
  constexpr size_t kMostOps = 32;
  auto op = dyn_cast_if_present<linalg::LinalgOp>(
      mlir::commfuse::getOnlyUser(product));
  if (!op || op->getBlock() != product.getParentBlock() ||
      op->getNumResults() != 1 || op.getNumReductionLoops() != 0 ||
      !mlir::commfuse::isMultiplied(getElementTypeOrSelf(op->getResult(0))) ||
      op.getBlock()->getOperations().size() > kMostOps)
    return nullptr;
  for (OpOperand &operand : op->getOpOperands())
    if (!op.getMatchingIndexingMap(&operand).isIdentity())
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

Operation *mlir::commfuse::matchEpilogue(Value product) {
  constexpr size_t kMostOperands = 2;
  Operation *op = matchElementwiseUser(product);
  if (!op)
    return nullptr;
  // The GEMM reads the others, so they must be there before it.
  auto isReady = [&](Value operand) {
    Operation *producer = operand.getDefiningOp();
    return isa<RankedTensorType>(operand.getType()) &&
           isMultiplied(getElementTypeOrSelf(operand)) &&
           (!producer || producer->getBlock() != op->getBlock() ||
            producer->isBeforeInBlock(product.getDefiningOp()));
  };
  SmallVector<Value> operands = getEpilogueOperands(product, op);
  return operands.size() <= kMostOperands && llvm::all_of(operands, isReady)
             ? op
             : nullptr;
}

Operation *mlir::commfuse::matchGate(ValueRange products,
                                     ArrayRef<ProductAttr> shapes) {
  Operation *op = matchElementwiseUser(products.front());
  return op && shapes.front() == shapes.back() && !shapes.front().getBias() &&
                 getOnlyUser(products.back()) == op &&
                 getEpilogueOperands(products.front(), op) ==
                     SmallVector{products.back()}
             ? op
             : nullptr;
}
