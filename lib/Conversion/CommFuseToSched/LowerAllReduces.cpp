//===- LowerAllReduces.cpp - All-reduces as schedules ---------------------===//

#include "Lowering.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace mlir::commfuse;

static Value convertFloat(OpBuilder &builder, Location loc, Value value,
                          Type type) {
  return convertScalarToDtype(builder, loc, value, type,
                              /*isUnsignedCast=*/false);
}

/// The sum of each row of f32, or of its squares.
static Value sumRows(ImplicitLocOpBuilder &builder, Value matrix,
                     bool ofSquares) {
  auto type = cast<RankedTensorType>(matrix.getType());
  Value empty = createEmpty(
      builder, builder.getLoc(), type.clone(type.getShape().drop_back()),
      getLargestType(matrix).getNumElements() / type.getShape().back());
  Value zero = arith::ConstantOp::create(builder, builder.getF32FloatAttr(0));
  Value start = linalg::FillOp::create(builder, zero, empty).getResult(0);
  auto accumulate = [&](OpBuilder &body, Location loc, ValueRange scalars) {
    Value term = ofSquares
                     ? arith::MulFOp::create(body, loc, scalars[0], scalars[0])
                     : scalars[0];
    Value total = arith::AddFOp::create(body, loc, term, scalars[1]);
    linalg::YieldOp::create(body, loc, total);
  };
  return linalg::ReduceOp::create(builder, matrix, start, type.getRank() - 1,
                                  accumulate)
      .getResult(0);
}

/// Applies `body` to each element of `matrix`, the mean that its row's entry of
/// `sums` gives, and its column's entry of each of `rows`, all in f32.
static Value
mapRows(ImplicitLocOpBuilder &builder, Value matrix, Value sums,
        ValueRange rows, Type element,
        function_ref<Value(ImplicitLocOpBuilder &, ValueRange)> body) {
  auto type = cast<RankedTensorType>(matrix.getType()).clone(element);
  Value columns = arith::ConstantOp::create(
      builder, builder.getF32FloatAttr(type.getShape().back()));
  AffineMap whole = builder.getMultiDimIdentityMap(type.getRank());
  SmallVector<Value> inputs = {matrix, sums};
  llvm::append_range(inputs, rows);
  SmallVector<AffineMap> maps = {whole, whole.dropResult(type.getRank() - 1)};
  maps.append(rows.size(), whole.getMinorSubMap(1));
  maps.push_back(whole);
  SmallVector<utils::IteratorType> loops(type.getRank(),
                                         utils::IteratorType::parallel);
  Value init = createEmpty(builder, builder.getLoc(), type,
                           getLargestType(matrix).getNumElements());
  auto apply = [&](OpBuilder &nested, Location loc, ValueRange scalars) {
    ImplicitLocOpBuilder inner(loc, nested);
    auto wide = llvm::map_to_vector(scalars.drop_back(), [&](Value scalar) {
      return convertFloat(inner, loc, scalar, inner.getF32Type());
    });
    wide[1] = arith::DivFOp::create(inner, wide[1], columns);
    linalg::YieldOp::create(
        inner, convertFloat(inner, loc, body(inner, wide), element));
  };
  return linalg::GenericOp::create(builder, type, inputs, init, maps, loops,
                                   apply)
      .getResult(0);
}

/// `sum` is in f32.
static Value normalize(ImplicitLocOpBuilder &builder, AllReduceNormOp op,
                       Value sum) {
  if (op.getCentered())
    sum = mapRows(builder, sum, sumRows(builder, sum, /*ofSquares=*/false), {},
                  builder.getF32Type(),
                  [](ImplicitLocOpBuilder &body, ValueRange scalars) -> Value {
                    return arith::SubFOp::create(body, scalars[0], scalars[1]);
                  });
  Value epsilon = arith::ConstantOp::create(builder, op.getEpsilonAttr());
  Value one = arith::ConstantOp::create(builder, builder.getF32FloatAttr(1));
  auto scale = [&](ImplicitLocOpBuilder &body, ValueRange scalars) -> Value {
    Value factor = math::RsqrtOp::create(
        body, arith::AddFOp::create(body, scalars[1], epsilon));
    Value weight = op.getPlusOne()
                       ? arith::AddFOp::create(body, scalars[2], one)
                       : scalars[2];
    Value scaled = arith::MulFOp::create(
        body, arith::MulFOp::create(body, scalars[0], factor), weight);
    return op.getBias() ? arith::AddFOp::create(body, scaled, scalars[3])
                        : scaled;
  };
  return mapRows(builder, sum, sumRows(builder, sum, /*ofSquares=*/true),
                 op->getOperands().drop_front(2),
                 op.getInput().getType().getElementType(), scale);
}

static void separateNorm(AllReduceNormOp op, PatternRewriter &rewriter) {
  ImplicitLocOpBuilder builder(op.getLoc(), rewriter);
  Value reduced = AllReduceOp::create(builder, Reduction::Sum, op.getInput(),
                                      op.getGroups(), op.getAlgorithmsAttr(),
                                      op.getRequired());
  auto add = [&](Type element) {
    Value init = createEmpty(builder, op.getLoc(),
                             op.getInput().getType().clone(element),
                             getLargestType(reduced).getNumElements());
    auto body = [&](OpBuilder &inner, Location loc, ValueRange scalars) {
      Value lhs = convertFloat(inner, loc, scalars[0], element);
      Value rhs = convertFloat(inner, loc, scalars[1], element);
      linalg::YieldOp::create(
          inner, loc, arith::AddFOp::create(inner, loc, lhs, rhs).getResult());
    };
    return linalg::MapOp::create(builder, ValueRange{reduced, op.getResidual()},
                                 init, body)
        ->getResult(0);
  };
  Value sum = add(op.getResidual().getType().getElementType());
  Value wide =
      getElementTypeOrSelf(sum).isF32() ? sum : add(builder.getF32Type());
  rewriter.replaceOp(op, {sum, normalize(builder, op, wide)});
}

namespace {
struct LowerAllReduce
    : SchedulePattern<OpInterfaceRewritePattern<AllReduceOpInterface>> {
  using SchedulePattern::SchedulePattern;

  LogicalResult matchAndRewrite(AllReduceOpInterface op,
                                PatternRewriter &rewriter) const override {
    auto norm = dyn_cast<AllReduceNormOp>(*op);
    int64_t members = norm ? norm.getGroups().getSize() : 0;
    if (norm &&
        (!table.forGpu || members == 1 || members > abi::kMaxChannelMembers)) {
      separateNorm(norm, rewriter);
      return success();
    }
    auto build = [&](ScheduleBuilder &b) { decompose(b, op); };
    rewriter.replaceOp(
        op, table.execute(
                rewriter, op.getLoc(),
                {"all_reduce", cast<CollectiveOpInterface>(*op).getGroups(),
                 getMaxBatchOf(op.getReduced().front()),
                 op->getAttrDictionary(), build, /*takesAnyData=*/true},
                op->getOperands(), createResults(rewriter, op)));
    return success();
  }
};
} // namespace

void mlir::commfuse::populateAllReduceLowering(RewritePatternSet &patterns,
                                               ScheduleTable &table) {
  patterns.add<LowerAllReduce>(patterns.getContext(), table);
}
