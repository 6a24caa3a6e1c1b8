//===- ScalarTrace.h - One element's way through linalg ops -----*- C++ -*-===//
//
// Lets a matcher read a formula however it is cut into ops. Casts between
// f32, bf16 and f16, and dimensions of size 1 are passed over.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_TRANSFORMS_NORMALIZE_SCALARTRACE_H
#define COMMFUSE_LIB_TRANSFORMS_NORMALIZE_SCALARTRACE_H

#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Value.h"

namespace mlir::commfuse {

/// An element of a tensor. The matcher numbers the indices that it cares about,
/// and `axes` has one for each dimension that is not of size 1.
struct Element {
  bool operator==(const Element &) const = default;

  Value tensor;
  SmallVector<int> axes;
};

/// Every dimension of `tensor` with its own number as its axis.
Element getGeneralElement(Value tensor);

/// A scalar in the body of a linalg op, with the axis of each of its loops.
class Scalar {
public:
  Scalar() = default;
  explicit operator bool() const { return static_cast<bool>(value); }

  /// What the producer computes for `element`, if it is an all-parallel op.
  static Scalar of(Element element);
  /// The term, if the producer sums from zero along the axis `summed`.
  static Scalar termOf(Element element, int summed);

  /// The same value in the op that computes it, if that is another.
  Scalar resolve() const;
  /// The tensor element that this is a copy of. Its tensor is null if none.
  Element getSource() const;
  std::optional<double> getConstant() const;

  /// For a resolved scalar.
  Operation *getOp() const { return value ? value.getDefiningOp() : nullptr; }
  Scalar getOperand(unsigned index) const;

private:
  Scalar(Value value, SmallVector<int> loopAxes);
  static Scalar enter(Element element, std::optional<int> summed);
  /// The element of an input that this argument of the body is.
  Element read() const;

  Value value;
  SmallVector<int> loopAxes;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_NORMALIZE_SCALARTRACE_H
