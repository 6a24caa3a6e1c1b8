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

/// The f32 sum of the squares in each row.
static Value sumSquares(ImplicitLocOpBuilder &builder, Value matrix) {
  auto type = cast<RankedTensorType>(matrix.getType());
  Type f32 = builder.getF32Type();
  ArrayRef<int64_t> rows = type.getShape().drop_back();
  Value empty = createEmpty(
      builder, builder.getLoc(), RankedTensorType::get(rows, f32),
      getLargestType(matrix).getNumElements() / type.getShape().back());
  Value zero = arith::ConstantOp::create(builder, builder.getF32FloatAttr(0));
  Value start = linalg::FillOp::create(builder, zero, empty).getResult(0);
  auto accumulate = [&](OpBuilder &body, Location loc, ValueRange scalars) {
    Value wide = convertFloat(body, loc, scalars[0], f32);
    Value square = arith::MulFOp::create(body, loc, wide, wide);
    Value total = arith::AddFOp::create(body, loc, square, scalars[1]);
    linalg::YieldOp::create(body, loc, total);
  };
  return linalg::ReduceOp::create(builder, matrix, start, type.getRank() - 1,
                                  accumulate)
      .getResult(0);
}

static Value normalize(ImplicitLocOpBuilder &builder, AllReduceNormOp op,
                       Value sum) {
  RankedTensorType type = op.getInput().getType();
  Type f32 = builder.getF32Type();
  Value columns = arith::ConstantOp::create(
      builder, builder.getF32FloatAttr(type.getShape().back()));
  Value epsilon = arith::ConstantOp::create(builder, op.getEpsilonAttr());
  auto scale = [&](OpBuilder &nested, Location loc, ValueRange scalars) {
    ImplicitLocOpBuilder body(loc, nested);
    Value mean = arith::DivFOp::create(body, scalars[1], columns);
    Value factor =
        math::RsqrtOp::create(body, arith::AddFOp::create(body, mean, epsilon));
    Value scaled = arith::MulFOp::create(
        body, convertFloat(body, loc, scalars[0], f32), factor);
    scaled = arith::MulFOp::create(body, scaled,
                                   convertFloat(body, loc, scalars[2], f32));
    linalg::YieldOp::create(
        body, convertFloat(body, loc, scaled, type.getElementType()));
  };
  Value squares = sumSquares(builder, sum);
  AffineMap whole = builder.getMultiDimIdentityMap(type.getRank());
  SmallVector<utils::IteratorType> loops(type.getRank(),
                                         utils::IteratorType::parallel);
  return linalg::GenericOp::create(
             builder, type, ValueRange{sum, squares, op.getWeight()},
             createEmptyLike(builder, op.getLoc(), op.getInput()),
             {whole, whole.dropResult(type.getRank() - 1),
              whole.getMinorSubMap(1), whole},
             loops, scale)
      .getResult(0);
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
  Value sum = add(op.getInput().getType().getElementType());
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
        op, table.execute(rewriter, op.getLoc(),
                          {"all_reduce",
                           cast<CollectiveOpInterface>(*op).getGroups(),
                           getMaxBatchOf(op.getReduced().front()),
                           op->getAttrDictionary(), build},
                          op->getOperands(), createResults(rewriter, op)));
    return success();
  }
};
} // namespace

void mlir::commfuse::populateAllReduceLowering(RewritePatternSet &patterns,
                                               ScheduleTable &table) {
  patterns.add<LowerAllReduce>(patterns.getContext(), table);
}
