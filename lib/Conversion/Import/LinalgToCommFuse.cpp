//===- LinalgToCommFuse.cpp -----------------------------------------------===//

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Matchers.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CONVERTLINALGTOCOMMFUSE
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

namespace {
/// A tensor with the loop that runs along each of its dimensions.
struct Indexed {
  Value tensor;
  SmallVector<int64_t> loops;

  ArrayRef<int64_t> getShape() const {
    return cast<ShapedType>(tensor.getType()).getShape();
  }
};
} // namespace

/// Whether the body is exactly `out + a * b`, perhaps with a and b widened.
static bool multipliesAndAdds(Block &body) {
  auto add = body.getTerminator()->getOperand(0).getDefiningOp<arith::AddFOp>();
  if (!add || !llvm::is_contained(add->getOperands(), body.getArgument(2)))
    return false;
  Value term =
      add.getLhs() == body.getArgument(2) ? add.getRhs() : add.getLhs();
  auto multiply = term.getDefiningOp<arith::MulFOp>();
  if (!multiply)
    return false;
  auto factors = llvm::map_to_vector(multiply->getOperands(), [](Value factor) {
    auto extension = factor.getDefiningOp<arith::ExtFOp>();
    return extension ? extension.getIn() : factor;
  });
  return llvm::is_contained(factors, body.getArgument(0)) &&
         llvm::is_contained(factors, body.getArgument(1));
}

static bool isGemmOperand(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.getNumDynamicDims() <= 1 &&
         !llvm::is_contained(tensor.getShape(), 0) &&
         isa<Float32Type, BFloat16Type, Float16Type>(tensor.getElementType());
}

/// An empty tensor may hold anything, so it may as well hold zeros.
static bool isZero(Value value) {
  Operation *producer = value.getDefiningOp();
  if (!producer)
    return false;
  if (isa<linalg::FillOp, tensor::SplatOp, tensor::ExtractSliceOp,
          tensor::ExpandShapeOp, tensor::CollapseShapeOp>(producer))
    return isZero(producer->getOperand(0));
  if (auto choice = dyn_cast<scf::IfOp>(producer)) {
    unsigned index = cast<OpResult>(value).getResultNumber();
    return isZero(choice.thenYield().getOperand(index)) &&
           isZero(choice.elseYield().getOperand(index));
  }
  return isa<tensor::EmptyOp>(producer) ||
         matchPattern(value, m_AnyZeroFloat());
}

static Indexed arrange(ImplicitLocOpBuilder &builder, const Indexed &source,
                       ArrayRef<int64_t> loops) {
  if (ArrayRef(source.loops) == loops)
    return source;
  auto permutation = llvm::map_to_vector(loops, [&](int64_t loop) -> int64_t {
    return llvm::find(source.loops, loop) - source.loops.begin();
  });
  auto type =
      RankedTensorType::get(applyPermutation(source.getShape(), permutation),
                            getElementTypeOrSelf(source.tensor));
  Value init = createEmpty(builder, builder.getLoc(), type,
                           getLargestType(source.tensor).getNumElements());
  auto transpose =
      linalg::TransposeOp::create(builder, source.tensor, init, permutation);
  return {transpose->getResult(0), llvm::to_vector(loops)};
}

static Value widen(ImplicitLocOpBuilder &builder, Value tensor, Type element) {
  auto type = cast<ShapedType>(tensor.getType());
  if (type.getElementType() == element)
    return tensor;
  return arith::ExtFOp::create(builder, type.clone(element), tensor);
}

static void convertContraction(linalg::LinalgOp op) {
  if (op.getNumDpsInputs() != 2 || op->getNumResults() != 1 ||
      op.getNumReductionLoops() != 1 || !op.hasOnlyProjectedPermutations() ||
      !llvm::all_of(op->getOperandTypes(), isGemmOperand) ||
      !multipliesAndAdds(*op.getBlock()))
    return;
  FailureOr<linalg::ContractionDimensions> dims =
      linalg::inferContractionDims(op);
  if (failed(dims) || dims->k.size() != 1 || dims->m.empty() ||
      dims->n.empty() ||
      dims->m.size() + dims->n.size() + 1 != op.getNumLoops())
    return;

  auto getIndexed = [&](unsigned operand) {
    AffineMap map = op.getIndexingMapsArray()[operand];
    Indexed indexed{op->getOperand(operand)};
    for (unsigned dim : llvm::seq(map.getNumResults()))
      indexed.loops.push_back(map.getDimPosition(dim));
    return indexed;
  };
  Indexed lhs = getIndexed(0), weight = getIndexed(1), init = getIndexed(2);
  // The weight is the matrix, and if both are, the one with the result's
  // columns.
  if (weight.loops.size() != 2 ||
      (lhs.loops.size() == 2 &&
       llvm::is_contained(lhs.loops, init.loops.back())))
    std::swap(lhs, weight);
  int64_t k = dims->k.front();
  if (weight.loops.size() != 2 || llvm::is_contained(init.loops, k) ||
      varies(weight.tensor) || varies(lhs.tensor) != varies(init.tensor) ||
      ShapedType::isDynamic(
          lhs.getShape()[llvm::find(lhs.loops, k) - lhs.loops.begin()]))
    return;
  bool transposed = weight.loops.back() == k;
  int64_t n = weight.loops[transposed ? 0 : 1];

  ImplicitLocOpBuilder builder(op.getLoc(), op);
  SmallVector<int64_t> loops = init.loops;
  llvm::erase(loops, n);
  loops.push_back(k);
  lhs = arrange(builder, lhs, loops);
  SmallVector<int64_t> shape(lhs.getShape());
  int64_t rows = countElements(ArrayRef(shape).drop_back());
  Value matrix =
      createReshape(builder, op.getLoc(), lhs.tensor, {rows, shape.back()});

  Type element = getElementTypeOrSelf(init.tensor);
  if (getElementTypeOrSelf(matrix) != getElementTypeOrSelf(weight.tensor)) {
    matrix = widen(builder, matrix, element);
    weight.tensor = widen(builder, weight.tensor, element);
  }
  auto gemm = GemmOp::create(builder, matrix, Weight{weight.tensor, transposed},
                             element);

  loops.back() = n;
  shape.back() = gemm.getType().getDimSize(1);
  Indexed product{createReshape(builder, op.getLoc(), gemm, shape), loops};
  Value result = arrange(builder, product, init.loops).tensor;
  if (!isZero(init.tensor))
    result = arith::AddFOp::create(builder, result, init.tensor);
  op->replaceAllUsesWith(ValueRange(result));
  op->erase();
}

namespace {
struct ConvertLinalgToCommFusePass
    : mlir::commfuse::impl::ConvertLinalgToCommFuseBase<
          ConvertLinalgToCommFusePass> {
  void runOnOperation() override {
    if (failed(verifyBounds(getOperation())))
      return signalPassFailure();
    getOperation()->walk(convertContraction);
  }
};
} // namespace
