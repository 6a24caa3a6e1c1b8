//===- Batch.h - Sizes that vary from call to call --------------*- C++ -*-===//
//
// A tensor may have one dynamic dimension. All dynamic sizes of a function are
// proportional to one number, the batch, so each is known by its bound: the
// value that it takes at the largest batch.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_DIALECT_COMMFUSE_BATCH_H
#define COMMFUSE_DIALECT_COMMFUSE_BATCH_H

#include "mlir/IR/Builders.h"

namespace mlir::commfuse {

/// On a function's argument: the bound of its dynamic dimension.
constexpr StringLiteral kMaxSizeAttr = "commfuse.max_size";
/// On a function: the largest batch, which divides all of its bounds.
constexpr StringLiteral kMaxBatchAttr = "commfuse.max_batch";
/// On an op with one result: its elements, or its value if it is an index, at
/// the largest batch. Unlike a bound, that survives a reshape of the op.
constexpr StringLiteral kMaxElementsAttr = "commfuse.max_elements";

/// Whether `value` is a tensor or buffer with a dynamic dimension.
bool varies(Value value);

/// The place of the first dynamic dimension, or the rank if there is none.
int64_t getDynamicDim(ShapedType type);

/// The bound of an index, or of the dynamic dimension of a tensor or buffer.
/// Nothing unless it is proportional to the arguments' sizes.
std::optional<int64_t> findBound(Value value);

/// Renews kMaxElementsAttr on just enough ops under `root` that finding any
/// bound takes a few steps, however long the program is.
void anchorBounds(Operation *root);

/// Reports the first varying value under `op` that has no bound. The functions
/// below rely on there being none.
LogicalResult verifyBounds(Operation *op);

/// The static type that a tensor or buffer has at the largest batch.
RankedTensorType getLargestType(Value value);

/// Of the function around `op`; 1 if nothing varies there.
int64_t getMaxBatch(Operation *op);
/// The same if `value` varies, and otherwise 1.
int64_t getMaxBatchOf(Value value);

/// A tensor of `type`, which has `elements` at the largest batch.
Value createEmpty(OpBuilder &builder, Location loc, RankedTensorType type,
                  int64_t elements);

/// A tensor of the type and size of `tensor`.
Value createEmptyLike(OpBuilder &builder, Location loc, Value tensor);

/// The operands that an op needs to allocate something shaped like `value`.
SmallVector<Value> createDynamicSizes(OpBuilder &builder, Location loc,
                                      Value value);

} // namespace mlir::commfuse

#endif // COMMFUSE_DIALECT_COMMFUSE_BATCH_H
