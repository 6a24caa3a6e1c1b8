//===- LinalgMatchers.h - What a linalg op computes -------------*- C++ -*-===//
//
// These look at indexing maps and bodies, so named and generic ops match alike.
// Each returns null if its argument is something else.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_DIALECT_COMMFUSE_LINALGMATCHERS_H
#define COMMFUSE_DIALECT_COMMFUSE_LINALGMATCHERS_H

#include "mlir/IR/AffineMap.h"
#include "mlir/IR/Value.h"

namespace mlir::commfuse {

class ProductAttr;

/// The op that all uses of `value` belong to.
Operation *getOnlyUser(Value value);

bool isReshape(Operation *op);

/// The tensor that `value` is a reshape of, or else `value`.
Value skipReshapes(Value value);

/// The tensor whose dimensions `value` permutes. `map` is set to lead from the
/// indices of `value` to those of that tensor.
Value matchPermutation(Value value, AffineMap &map);

/// The two floating-point tensors, of its own type, that `value` is the sum of.
std::pair<Value, Value> matchAddition(Value value);

/// The matrix whose transpose is `value`.
Value matchTranspose(Value value);

/// The tensor that `value` widens to another floating-point type.
Value matchExtension(Value value);

/// The tensor that `value` rounds to nearest in a narrower type.
Value matchTruncation(Value value);

/// The single row, perhaps of a narrower type and with leading dimensions of 1,
/// that every row of `value` equals.
Value matchRepeatedRow(Value value);

/// Such a row that `op` adds to every row of `matrix`.
Value matchRowAddition(Operation *op, Value matrix);

/// The only user of `product`, if that is a linalg op that a kernel can apply
/// to each element before it stores it. Its result is f32, bf16 or f16.
Operation *matchEpilogue(Value product);
/// The tensors that it reads besides the product.
SmallVector<Value> getEpilogueOperands(Value product, Operation *epilogue);
/// Such an op that alone reads two equal products of one lhs, and nothing else.
Operation *matchGate(ValueRange products, ArrayRef<ProductAttr> shapes);
/// That op, if `op` is an all_gather_gemm whose kernel will apply it.
Operation *findAbsorbedGate(Operation *op);
/// Either kind of op, if `result` is the product of a kernel that will apply
/// it.
Operation *findAbsorbedUser(Value result);

} // namespace mlir::commfuse

#endif // COMMFUSE_DIALECT_COMMFUSE_LINALGMATCHERS_H
