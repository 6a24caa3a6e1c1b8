//===- Parts.h - Where the members' parts lie in a tensor -------*- C++ -*-===//
//
// In memory, a gathered or scattered tensor is a number of runs, and each run
// holds one block of every member. That stays true in every reshape of it.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_TRANSFORMS_NORMALIZE_PARTS_H
#define COMMFUSE_LIB_TRANSFORMS_NORMALIZE_PARTS_H

#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// A size that may grow with the batch.
struct Count {
  /// At batch 1.
  int64_t least = 1;
  bool varies = false;

  /// Of the first `dims` dimensions of `tensor`.
  static Count of(Value tensor, int64_t dims);
  static Count of(Value tensor);

  bool operator==(const Count &) const = default;
  Count operator*(int64_t factor) const { return {least * factor, varies}; }
  Count operator/(Count divisor) const {
    return {least / divisor.least, varies && !divisor.varies};
  }
  /// At every batch. Never if either is 0.
  bool divides(Count multiple) const {
    return least > 0 && multiple.least > 0 && multiple.least % least == 0 &&
           (multiple.varies || !varies);
  }
  bool isOne() const { return *this == Count(); }
  /// As a shape spells it.
  int64_t getSize() const { return varies ? ShapedType::kDynamic : least; }
};

/// The dimension of a view that goes through the members, `runs` times.
struct Place {
  int64_t dim;
  Count runs;
};

struct Parts {
  Count runs;
  int64_t members;

  static Parts of(AllGatherOp gather);
  static Parts of(ReduceScatterOp scatter);

  bool operator==(const Parts &) const = default;

  /// Whether `rows` equal rows of the tensor each lie within a block.
  bool holdWhole(Count rows) const { return (runs * members).divides(rows); }

  /// Nothing if no one dimension of `view` goes through the members.
  std::optional<Place> locate(Value view) const;
};

/// The shape of `view`, with the dimension at `place` split into its runs and
/// their length.
SmallVector<int64_t> splitIntoRuns(Value view, Place place);

/// `shape` with dimension `dim` divided among `members`.
SmallVector<int64_t> getShardShape(ArrayRef<int64_t> shape, int64_t dim,
                                   int64_t members);

/// The uses of `value` and of its reshapes, other than by reshapes.
SmallVector<OpOperand *> findUsesOfViews(Value value);

/// The one op that reads `value` or its reshapes, or null.
Operation *getOnlyReader(Value value);

/// Erases `op` and all that is made from it, which nothing may need.
void eraseWithUsers(RewriterBase &rewriter, Operation *op);

/// Whether `value` is a GEMM's result or a sum of such, perhaps reshaped.
bool isProduct(Value value);

/// The GEMMs that the scattered value is the sum of, in one reshape. Empty if
/// there are none, or if something else needs one.
SmallVector<GemmOp> findTerms(ReduceScatterOp scatter);

/// Whether two tensors that the ranks sum may be added before that, rather than
/// after. This reorders a sum, which is harmless in f32. A sum of GEMMs in bf16
/// has the range of f32, and its terms are no more exact than it is.
bool mayAddFirst(Value first, Value second);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_NORMALIZE_PARTS_H
