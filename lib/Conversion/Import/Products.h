//===- Products.h - Any product of matrices, as GEMMs -----------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_IMPORT_PRODUCTS_H
#define COMMFUSE_LIB_CONVERSION_IMPORT_PRODUCTS_H

#include "mlir/IR/Builders.h"

namespace mlir::commfuse {

/// A matrix, or a batch of them.
struct Matrices {
  Value tensor;
  bool transposed;
};

/// One GEMM, or a loop of them over a batch or over a summed dimension that
/// varies. The columns of `weight` may not vary.
Value createProducts(ImplicitLocOpBuilder &builder, Matrices lhs,
                     Matrices weight, Type element);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_IMPORT_PRODUCTS_H
