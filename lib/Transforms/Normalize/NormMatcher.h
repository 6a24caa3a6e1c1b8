//===- NormMatcher.h - The formulas of all_reduce_norm ----------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_NORMALIZE_NORMMATCHER_H
#define COMMFUSE_LIB_TRANSFORMS_NORMALIZE_NORMMATCHER_H

#include "ScalarTrace.h"

#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// Recognizes them in what follows an all-reduce.
class NormMatcher {
public:
  explicit NormMatcher(AllReduceOp op)
      : reduced(getGeneralElement(op)), type(op.getType()),
        column(type.getRank() - 1) {}

  /// Whether `tensor` is the sum, in the type of `residual`.
  bool matchesSum(Value tensor);
  /// If so, `norm` describes it. It may be of any element type.
  bool matchesNormalized(Value tensor);

  struct Norm {
    /// Either may be null.
    Value weight, bias;
    double epsilon = 0;
    bool plusOne = false, isCentered = false;
  };

  Value residual;
  Norm norm;

private:
  using Predicate = function_ref<bool(const Scalar &)>;

  bool hasShape(Value tensor) const;
  /// The vector that `scalar` is the column's entry of, or null.
  Value matchRow(const Scalar &scalar) const;
  bool isScaled(const Scalar &scalar, Norm &found);
  bool isSum(const Scalar &scalar);
  bool isDeviation(const Scalar &scalar);
  /// Whether it is the mean, along a row, of a product of `power` such factors.
  bool isMean(const Scalar &scalar, size_t power, Predicate isFactor) const;
  bool isVariance(const Scalar &scalar);
  /// Whether it is such a root of the mean square plus a constant.
  template <typename RootOp>
  bool isRoot(const Scalar &scalar, Norm &found);

  Element reduced;
  RankedTensorType type;
  int column;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_NORMALIZE_NORMMATCHER_H
