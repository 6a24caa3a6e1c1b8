//===- NormMatcher.cpp - The formulas of all_reduce_norm ------------------===//

#include "NormMatcher.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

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
} // namespace

/// Whether `scalar` is such an op, and `matches` takes its operands. Those of a
/// commutative op are tried both ways round.
template <typename OpTy>
static bool
matchBinary(const Scalar &scalar,
            function_ref<bool(const Scalar &, const Scalar &)> matches) {
  Scalar resolved = scalar.resolve();
  if (!isa_and_present<OpTy>(resolved.getOp()))
    return false;
  Scalar left = resolved.getOperand(0), right = resolved.getOperand(1);
  return matches(left, right) ||
         (OpTy::template hasTrait<OpTrait::IsCommutative>() &&
          matches(right, left));
}

bool NormMatcher::hasShape(Value tensor) const {
  auto other = dyn_cast<RankedTensorType>(tensor.getType());
  return other && other.getShape() == type.getShape();
}

Value NormMatcher::matchRow(const Scalar &scalar) const {
  Element source = scalar.getSource();
  return source.axes == SmallVector<int>{column} &&
                 cast<ShapedType>(source.tensor.getType()).getRank() == 1 &&
                 AllReduceNormOp::takesElements(source.tensor.getType(), type)
             ? source.tensor
             : nullptr;
}

bool NormMatcher::isSum(const Scalar &scalar) {
  return matchBinary<arith::AddFOp>(
      scalar, [&](const Scalar &first, const Scalar &second) {
        Element other = second.getSource();
        if (first.getSource() != reduced || !other.tensor ||
            other.axes != reduced.axes || !hasShape(other.tensor) ||
            !AllReduceNormOp::takesElements(other.tensor.getType(), type) ||
            (residual && residual != other.tensor))
          return false;
        residual = other.tensor;
        return true;
      });
}

bool NormMatcher::isMean(const Scalar &scalar, size_t power,
                         Predicate isFactor) const {
  Factors mean(scalar);
  if (mean.others.size() != 1 || !mean.divisors.empty())
    return false;
  Factors term(Scalar::termOf(mean.others.front().getSource(), column));
  // 1 / columns may have been rounded to f32.
  constexpr double kSlack = 1e-6;
  return std::abs(mean.constant * term.constant * type.getShape().back() - 1) <
             kSlack &&
         term.others.size() == power && term.divisors.empty() &&
         llvm::all_of(term.others, isFactor);
}

bool NormMatcher::isDeviation(const Scalar &scalar) {
  return matchBinary<arith::SubFOp>(
      scalar, [&](const Scalar &sum, const Scalar &mean) {
        return isSum(sum) &&
               isMean(mean, 1, [&](const Scalar &term) { return isSum(term); });
      });
}

bool NormMatcher::isVariance(const Scalar &scalar) {
  auto isTerm = [&](const Scalar &term) { return isSum(term); };
  // Flax writes max(0, mean(x * x) - mean(x) * mean(x)), which is less
  // accurate.
  auto isDifference = [&](const Scalar &difference) {
    return matchBinary<arith::SubFOp>(
        difference, [&](const Scalar &squares, const Scalar &square) {
          return isMean(squares, 2, isTerm) &&
                 matchBinary<arith::MulFOp>(
                     square, [&](const Scalar &x, const Scalar &y) {
                       return isMean(x, 1, isTerm) && isMean(y, 1, isTerm);
                     });
        });
  };
  return isMean(scalar, 2,
                [&](const Scalar &term) { return isDeviation(term); }) ||
         matchBinary<arith::MaximumFOp>(
             scalar, [&](const Scalar &zero, const Scalar &other) {
               return zero.getConstant() == 0.0 && isDifference(other);
             });
}

template <typename RootOp>
bool NormMatcher::isRoot(const Scalar &scalar, Norm &found) {
  Scalar root = scalar.resolve();
  return isa_and_present<RootOp>(root.getOp()) &&
         matchBinary<arith::AddFOp>(
             root.getOperand(0),
             [&](const Scalar &epsilon, const Scalar &mean) {
               std::optional<double> constant = epsilon.getConstant();
               found.epsilon = constant.value_or(0);
               return constant &&
                      (found.isCentered
                           ? isVariance(mean)
                           : isMean(mean, 2, [&](const Scalar &term) {
                               return isSum(term);
                             }));
             });
}

bool NormMatcher::isScaled(const Scalar &scalar, Norm &found) {
  Factors factors(scalar);
  auto take = [&](Predicate matches) {
    auto *factor = llvm::find_if(factors.others, matches);
    return factor != factors.others.end() &&
           (factors.others.erase(factor), true);
  };
  found.isCentered =
      take([&](const Scalar &factor) { return isDeviation(factor); });
  if (factors.constant != 1 ||
      !(found.isCentered ||
        take([&](const Scalar &factor) { return isSum(factor); })))
    return false;
  bool hasRoot =
      factors.divisors.empty()
          ? take([&](const Scalar &factor) {
              return isRoot<math::RsqrtOp>(factor, found);
            })
          : factors.divisors.size() == 1 &&
                isRoot<math::SqrtOp>(factors.divisors.front(), found);
  // This spares the op that would add the one.
  found.plusOne = take([&](const Scalar &factor) {
    return matchBinary<arith::AddFOp>(
        factor, [&](const Scalar &one, const Scalar &row) {
          return one.getConstant() == 1.0 && (found.weight = matchRow(row));
        });
  });
  if (!found.plusOne)
    take([&](const Scalar &factor) {
      return static_cast<bool>(found.weight = matchRow(factor));
    });
  return hasRoot && factors.others.empty();
}

bool NormMatcher::matchesSum(Value tensor) {
  return hasShape(tensor) && isSum(Scalar::of({tensor, reduced.axes})) &&
         tensor.getType() == residual.getType();
}

bool NormMatcher::matchesNormalized(Value tensor) {
  if (!hasShape(tensor))
    return false;
  Scalar scalar = Scalar::of({tensor, reduced.axes});
  Norm found;
  auto isBiased = [&](const Scalar &scaled, const Scalar &bias) {
    found = {.bias = matchRow(bias)};
    return found.bias && isScaled(scaled, found) &&
           (!found.weight || found.weight.getType() == found.bias.getType());
  };
  if (!isScaled(scalar, found) && !matchBinary<arith::AddFOp>(scalar, isBiased))
    return false;
  norm = found;
  return true;
}
