//===- LinalgMatchers.h - What a linalg op computes -------------*- C++ -*-===//
//
// These look at indexing maps and bodies, so named and generic ops match alike.
// Each returns null if its argument is something else.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_DIALECT_LINALGMATCHERS_H
#define COMMFUSE_DIALECT_LINALGMATCHERS_H

#include "mlir/IR/Value.h"

namespace mlir::commfuse {

/// The op that all uses of `value` belong to.
Operation *getOnlyUser(Value value);

/// The matrix whose transpose is `value`.
Value matchTranspose(Value value);

/// The tensor that `value` widens to another floating-point type.
Value matchExtension(Value value);

/// The tensor that `value` rounds to nearest in a narrower type.
Value matchTruncation(Value value);

/// The vector, perhaps of a narrower type, that every row of `value` equals.
Value matchRepeatedRow(Value value);

/// The vector, perhaps of a narrower type, that `op` adds to every row of
/// `matrix`.
Value matchRowAddition(Operation *op, Value matrix);

/// The only user of `product`, if that is a linalg op that a kernel can apply
/// to each element before it stores it. Its result is f32, bf16 or f16.
Operation *matchEpilogue(Value product);

} // namespace mlir::commfuse

#endif // COMMFUSE_DIALECT_LINALGMATCHERS_H
