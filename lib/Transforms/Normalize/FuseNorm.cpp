//===- FuseNorm.cpp - All-reduce, residual and RMSNorm --------------------===//

#include "AllReduceRewrites.h"
#include "ScalarTrace.h"
#include "Transforms/Dependences.h"

#include "commfuse/Dialect/CommFuse/LinalgMatchers.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace mlir::commfuse;

namespace {
/// A product, taken apart.
struct Factors {
  explicit Factors(const Scalar &product) { add(product); }

  double constant = 1;
  SmallVector<Scalar> others, divisors;

private:
  void add(const Scalar &factor) {
    constexpr int kMostSteps = 32;
    Scalar resolved = factor.resolve();
    Operation *op = ++steps < kMostSteps ? resolved.getOp() : nullptr;
    if (std::optional<double> value = factor.getConstant()) {
      constant *= *value;
    } else if (isa_and_present<arith::MulFOp>(op)) {
      add(resolved.getOperand(0));
      add(resolved.getOperand(1));
    } else if (isa_and_present<arith::DivFOp>(op)) {
      add(resolved.getOperand(0));
      if (std::optional<double> divisor = resolved.getOperand(1).getConstant())
        constant /= *divisor;
      else
        divisors.push_back(resolved.getOperand(1));
    } else if (isa_and_present<math::PowFOp, math::FPowIOp>(op) &&
               resolved.getOperand(1).getConstant() == 2.0) {
      add(resolved.getOperand(0));
      add(resolved.getOperand(0));
    } else {
      others.push_back(factor);
    }
  }

  int steps = 0;
};

/// Recognizes the formulas of all_reduce_norm in what follows an all-reduce.
class NormMatcher {
public:
  explicit NormMatcher(AllReduceOp op)
      : reduced(getGeneralElement(op)), type(op.getType()),
        column(type.getRank() - 1) {}

  bool matchesSum(Value tensor) {
    return tensor.getType() == type &&
           isSum(Scalar::of({tensor, reduced.axes}));
  }

  bool matchesNormalized(Value tensor) {
    if (tensor.getType() != type)
      return false;
    Factors factors(Scalar::of({tensor, reduced.axes}));
    int sums = 0, scales = 0;
    Value weightFound;
    for (const Scalar &factor : factors.others) {
      Element source = factor.getSource();
      if (isSum(factor))
        ++sums;
      else if (isRoot<math::RsqrtOp>(factor))
        ++scales;
      else if (!weightFound && source.axes == SmallVector<int>{column} &&
               source.tensor.getType() ==
                   type.clone(type.getShape().take_back()))
        weightFound = source.tensor;
      else
        return false;
    }
    if (factors.constant != 1 || sums != 1 ||
        scales + factors.divisors.size() != 1 ||
        !llvm::all_of(factors.divisors,
                      [&](const Scalar &s) { return isRoot<math::SqrtOp>(s); }))
      return false;
    weight = weightFound;
    epsilon = foundEpsilon;
    return true;
  }

  Value residual;
  /// Null if the norm has none.
  Value weight;
  double epsilon = 0;

private:
  bool isSum(const Scalar &scalar) {
    Scalar sum = scalar.resolve();
    if (!isa_and_present<arith::AddFOp>(sum.getOp()))
      return false;
    for (unsigned side : {0, 1}) {
      Element other = sum.getOperand(1 - side).getSource();
      if (sum.getOperand(side).getSource() == reduced && other.tensor &&
          other.axes == reduced.axes && other.tensor.getType() == type &&
          (!residual || residual == other.tensor)) {
        residual = other.tensor;
        return true;
      }
    }
    return false;
  }

  /// Whether `scalar` is such a root of the mean square plus a constant.
  template <typename RootOp>
  bool isRoot(const Scalar &scalar) {
    Scalar root = scalar.resolve();
    Scalar sum = isa_and_present<RootOp>(root.getOp())
                     ? root.getOperand(0).resolve()
                     : Scalar();
    if (!isa_and_present<arith::AddFOp>(sum.getOp()))
      return false;
    for (unsigned side : {0, 1})
      if (std::optional<double> constant = sum.getOperand(side).getConstant();
          constant && isMeanSquare(sum.getOperand(1 - side))) {
        foundEpsilon = *constant;
        return true;
      }
    return false;
  }

  bool isMeanSquare(const Scalar &scalar) {
    Factors mean(scalar);
    if (mean.others.size() != 1 || !mean.divisors.empty())
      return false;
    Factors square(Scalar::termOf(mean.others.front().getSource(), column));
    // 1 / columns may have been rounded to f32.
    constexpr double kSlack = 1e-6;
    return std::abs(mean.constant * square.constant * type.getShape().back() -
                    1) < kSlack &&
           square.others.size() == 2 && square.divisors.empty() &&
           llvm::all_of(
               square.others,
               [&](const Scalar &factor) { return isSum(factor); });
  }

  Element reduced;
  RankedTensorType type;
  int column;
  double foundEpsilon = 0;
};

/// The ops between an all-reduce and its norm.
struct NormRegion {
  SetVector<Operation *> ops;
  SmallVector<Value> sums;
  Value normalized;
};
} // namespace

static bool isPlainLocalOp(Operation *op) {
  return isa<linalg::LinalgOp, tensor::ExpandShapeOp, tensor::CollapseShapeOp>(
      op);
}

/// Follows the uses of `op` up to the normalized value.
static NormRegion findRegion(AllReduceOp op, NormMatcher &matcher) {
  constexpr size_t kMostOps = 32;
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
  // The weight may follow what is already a norm without one.
  if (Operation *user =
          region.normalized ? getOnlyUser(region.normalized) : nullptr;
      user && user->getBlock() == op->getBlock() &&
      user->getNumResults() == 1 &&
      matcher.matchesNormalized(user->getResult(0))) {
    region.ops.insert(user);
    region.normalized = user->getResult(0);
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

void mlir::commfuse::fuseNorm(AllReduceOp op, const CostModel &model,
                              RewriterBase &rewriter) {
  RankedTensorType type = op.getType();
  if (op.getReduction() != Reduction::Sum ||
      !AllReduceNormOp::takesShape(type.getShape()) ||
      !isMultiplied(type.getElementType()))
    return;
  NormMatcher matcher(op);
  NormRegion region = findRegion(op, matcher);
  SmallVector<Operation *> replaced = findReplaced(op, region);
  if (!region.normalized || !llvm::is_contained(replaced, op))
    return;

  for (Value operand : {matcher.residual, matcher.weight})
    if (operand && llvm::is_contained(replaced, operand.getDefiningOp()))
      return;

  // The fused op goes after its operands, which must be before its users.
  Operation *last = op;
  for (Value operand : {matcher.residual, matcher.weight})
    if (Operation *producer = operand ? operand.getDefiningOp() : nullptr;
        producer && producer->getBlock() == op->getBlock() &&
        last->isBeforeInBlock(producer))
      last = producer;
  for (Value sum : region.sums)
    for (Operation *user : sum.getUsers())
      if (!llvm::is_contained(replaced, user) &&
          !last->isBeforeInBlock(getReader(*op->getBlock(), user)))
        return;

  rewriter.setInsertionPointAfter(last);
  Value weight = matcher.weight;
  if (!weight)
    weight = arith::ConstantOp::create(
        rewriter, op.getLoc(),
        DenseElementsAttr::get(
            type.clone(type.getShape().take_back()),
            rewriter.getFloatAttr(type.getElementType(), 1)));
  auto fused = AllReduceNormOp::create(
      rewriter, op.getLoc(), type, type, op.getInput(), matcher.residual,
      weight, APFloat(static_cast<float>(matcher.epsilon)), op.getGroups(),
      op.getAlgorithmsAttr(), op.getRequired());
  double keptUs = llvm::sum_of(llvm::map_range(
      replaced, [&](Operation *each) { return predictUs(each, model); }));
  if (!judgeRewrite(
          op, "norm",
          "applying the residual and the RMSNorm in the all-reduce's kernel",
          keptUs, predictUs(fused, model)))
    return rewriter.eraseOp(fused);
  rewriter.replaceAllUsesWith(region.normalized, fused.getNormalized());
  for (Value sum : region.sums)
    rewriter.replaceAllUsesWith(sum, fused.getSum());
  for (Operation *each : replaced)
    rewriter.eraseOp(each);
}
