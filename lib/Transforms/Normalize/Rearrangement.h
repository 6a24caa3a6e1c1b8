//===- Rearrangement.h - Rewrites that let a collective fuse ----*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_NORMALIZE_REARRANGEMENT_H
#define COMMFUSE_LIB_TRANSFORMS_NORMALIZE_REARRANGEMENT_H

#include "Transforms/Fuse/FusionPolicy.h"

namespace mlir::commfuse {

inline ArrayRef<int64_t> getShape(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getShape();
}

/// New ops that stand beside the old ones, until the cost model has compared
/// them. What is not kept is erased.
class Rearrangement : OpBuilder::Listener {
public:
  /// The decision is reported at `collective`, which is the first op replaced.
  /// `builder` starts just before it.
  Rearrangement(Operation *collective, const FusionPolicy &policy);

  /// `op` would no longer run. A collective must have nothing left to feed.
  void drop(Operation *op) { dropped.insert(op); }
  void redirect(OpOperand &use, Value value) { uses[&use] = value; }
  /// In the new ops too.
  void replace(Operation *op, Value value);

  /// What `use` would be redirected to, or else what it reads.
  Value lookUp(OpOperand &use) const;
  Block *getBlock() const { return collective->getBlock(); }

  /// The new ops allow `fusion`, which must beat `hiddenUs` of overlap.
  void allow(const Fusion &fusion, double hiddenUs);
  /// Likewise, after a further rewrite that has a decision of its own.
  void prepare(const Fusion &fusion);

  /// Keeps the new ops if they pay, or if they allow a fusion that is forced.
  bool settle(StringRef name, StringRef what);

  OpBuilder builder;

private:
  void notifyOperationInserted(Operation *op, OpBuilder::InsertPoint) override;

  Operation *collective;
  const FusionPolicy &policy;
  SmallVector<Operation *> created;
  SetVector<Operation *> dropped;
  llvm::MapVector<OpOperand *, Value> uses;
  SmallVector<std::pair<Operation *, Value>> replacements;
  bool allowsFusion = false;
  double gainUs = 0;
  bool isMeasured = true;
};

/// Each of these returns whether it changed anything.

/// Brings the members' parts into the rows of the GEMMs' left operand.
bool turnProducts(AllGatherOp gather, const FusionPolicy &policy);
/// Brings them into the rows of the GEMMs' result.
bool turnProducts(ReduceScatterOp scatter, const FusionPolicy &policy);

/// Puts interleaved rows in the members' order, around the GEMMs of `block`.
bool reorderRows(Block &block, const FusionPolicy &policy);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_NORMALIZE_REARRANGEMENT_H
