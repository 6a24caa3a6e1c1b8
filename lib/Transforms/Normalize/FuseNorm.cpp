//===- FuseNorm.cpp - All-reduce, residual and norm -----------------------===//

#include "AllReduceRewrites.h"
#include "NormMatcher.h"
#include "Transforms/Dependences.h"

#include "commfuse/Dialect/CommFuse/LinalgMatchers.h"
#include "commfuse/Transforms/Decision.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::commfuse;

namespace {
/// The ops between an all-reduce and its norm.
struct NormRegion {
  SetVector<Operation *> ops;
  SmallVector<Value> sums;
  Value normalized;
  NormMatcher::Norm norm;
};
} // namespace

static bool isPlainLocalOp(Operation *op) {
  return isa<linalg::LinalgOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
      op);
}

/// Follows the uses of `op` up to the normalized value.
static NormRegion findRegion(AllReduceOp op, NormMatcher &matcher) {
  constexpr size_t kMostOps = 48;
  NormRegion region;
  SmallVector<Value> reached = {op};
  for (size_t next = 0;
       next < reached.size() && reached.size() < kMostOps && !region.normalized;
       ++next) {
    for (Operation *user : reached[next].getUsers()) {
      if (user->getBlock() != op->getBlock() || !isPlainLocalOp(user) ||
          !region.ops.insert(user))
        continue;
      for (Value result : user->getResults()) {
        if (!region.normalized && matcher.matchesNormalized(result))
          region.normalized = result;
        else
          reached.push_back(result);
      }
    }
  }
  // A weight, a bias and a cast may follow what is already a norm. The last of
  // those with the all-reduce's type counts.
  SmallVector<Operation *> further;
  for (Value value = region.normalized; value;) {
    if (value.getType() == op.getType()) {
      region.ops.insert_range(further);
      region.normalized = value;
    }
    if (value == region.normalized)
      region.norm = matcher.norm;
    Operation *user = getOnlyUser(value);
    bool goesOn = user && user->getBlock() == op->getBlock() &&
                  user->getNumResults() == 1 &&
                  matcher.matchesNormalized(user->getResult(0));
    further.push_back(user);
    value = goesOn ? user->getResult(0) : Value();
  }
  region.sums = llvm::filter_to_vector(
      reached, [&](Value value) { return matcher.matchesSum(value); });
  return region;
}

/// The ops of the region that are dead once its sums and its normalized value
/// come from elsewhere, last first.
static SmallVector<Operation *> findReplaced(AllReduceOp op,
                                             const NormRegion &region) {
  SmallVector<Operation *> candidates(region.ops.begin(), region.ops.end());
  candidates.push_back(op);
  llvm::sort(candidates,
             [](Operation *a, Operation *b) { return b->isBeforeInBlock(a); });
  SmallVector<Operation *> dead;
  auto isDead = [&](Value value) {
    return value == region.normalized ||
           llvm::is_contained(region.sums, value) ||
           llvm::all_of(value.getUsers(), [&](Operation *user) {
             return llvm::is_contained(dead, user);
           });
  };
  for (Operation *candidate : candidates)
    if (llvm::all_of(candidate->getResults(), isDead))
      dead.push_back(candidate);
  return dead;
}

/// Whether the region reduces and takes a root, as any norm does.
static bool looksLikeNorm(const NormRegion &region) {
  bool reduces = false, hasRoot = false;
  for (Operation *op : region.ops) {
    auto structured = dyn_cast<linalg::LinalgOp>(op);
    reduces |= structured && structured.getNumReductionLoops() != 0;
    op->walk([&](Operation *scalar) {
      hasRoot |= isa<math::RsqrtOp, math::SqrtOp>(scalar);
    });
  }
  return reduces && hasRoot;
}

/// The fused op goes after its operands.
static Operation *findLastProducer(AllReduceOp op, ArrayRef<Value> operands) {
  Operation *last = op;
  for (Value operand : operands)
    if (Operation *producer = operand ? operand.getDefiningOp() : nullptr;
        producer && producer->getBlock() == op->getBlock() &&
        last->isBeforeInBlock(producer))
      last = producer;
  return last;
}

/// Empty if one op can stand for `replaced`.
static StringRef explainUnfusable(AllReduceOp op, const NormRegion &region,
                                  ArrayRef<Value> operands,
                                  ArrayRef<Operation *> replaced) {
  if (op.getReduction() != Reduction::Sum ||
      !isMultiplied(op.getType().getElementType()))
    return "the all-reduce is not a sum of f32, bf16 or f16";
  if (!AllReduceNormOp::takesShape(op.getType().getShape()))
    return "its rows are not of 8 to 16384 elements, in eights";
  if (!operands.front())
    return "no residual of the all-reduce's shape, and of its type or f32, is "
           "added first";
  if (!region.normalized)
    return "it is not an RMSNorm or LayerNorm of the sum's rows, with a vector "
           "for its weight";
  if (region.normalized.getType() != op.getType())
    return "its result has another type than the all-reduce";
  if (!llvm::is_contained(replaced, op))
    return "something else reads the all-reduce, or a value within the norm";
  for (Value operand : operands)
    if (operand && llvm::is_contained(replaced, operand.getDefiningOp()))
      return "its residual or weight is computed from the all-reduce";
  Operation *last = findLastProducer(op, operands);
  for (Value sum : region.sums)
    for (Operation *user : sum.getUsers())
      if (!llvm::is_contained(replaced, user) &&
          !last->isBeforeInBlock(getReader(*op->getBlock(), user)))
        return "the sum is needed before the weight is ready";
  return "";
}

void mlir::commfuse::fuseNorm(AllReduceOp op, const CostModel &model,
                              RewriterBase &rewriter) {
  RankedTensorType type = op.getType();
  if (type.getRank() == 0)
    return;
  NormMatcher matcher(op);
  NormRegion region = findRegion(op, matcher);
  SmallVector<Operation *> replaced = findReplaced(op, region);
  auto [weight, bias, epsilon, plusOne, isCentered] = region.norm;
  Value operands[] = {matcher.residual, weight, bias};
  if (StringRef why = explainUnfusable(op, region, operands, replaced);
      !why.empty()) {
    if (region.normalized || looksLikeNorm(region))
      Decision{"all_reduce_rewrite",
               "unfused",
               ("a norm follows, but " + why).str(),
               {{"unfused", predictUs(op, model)}},
               /*schedule=*/"",
               model.isMeasured(op)}
          .report(op);
    return;
  }

  rewriter.setInsertionPointAfter(findLastProducer(op, operands));
  if (!weight) {
    auto row = cast<ShapedType>(bias ? bias.getType()
                                     : type.clone(type.getShape().take_back()));
    weight = arith::ConstantOp::create(
        rewriter, op.getLoc(),
        DenseElementsAttr::get(row,
                               rewriter.getFloatAttr(row.getElementType(), 1)));
  }
  auto fused = AllReduceNormOp::create(
      rewriter, op.getLoc(), matcher.residual.getType(), type, op.getInput(),
      matcher.residual, weight, bias, APFloat(static_cast<float>(epsilon)),
      plusOne, isCentered, op.getGroups(), op.getAlgorithmsAttr(),
      op.getRequired());
  double keptUs = llvm::sum_of(llvm::map_range(
      replaced, [&](Operation *each) { return predictUs(each, model); }));
  if (!judgeRewrite(op, "norm",
                    isCentered ? "applying the residual and the LayerNorm in "
                                 "the all-reduce's kernel"
                               : "applying the residual and the RMSNorm in the "
                                 "all-reduce's kernel",
                    keptUs, predictUs(fused, model)))
    return rewriter.eraseOp(fused);
  rewriter.replaceAllUsesWith(region.normalized, fused.getNormalized());
  for (Value sum : region.sums)
    rewriter.replaceAllUsesWith(sum, fused.getSum());
  for (Operation *each : replaced)
    rewriter.eraseOp(each);
}
