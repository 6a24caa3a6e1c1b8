//===- Verifiers.h - Checks that several ops share --------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_DIALECT_COMMFUSE_VERIFIERS_H
#define COMMFUSE_LIB_DIALECT_COMMFUSE_VERIFIERS_H

#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// Of a fused GEMM.
LogicalResult verifyRivals(Operation *op, Attribute rivals);
LogicalResult verifySchedules(CollectiveOpInterface op);

LogicalResult verifyGroups(CollectiveOpInterface op);

LogicalResult verifyReduction(Operation *op, Reduction reduction, Type element);

/// The type of the members' tensors concatenated along `dim`.
FailureOr<RankedTensorType> verifyConcat(CollectiveOpInterface op,
                                         RankedTensorType type, int64_t dim);

/// The type of one member's part along `dim`.
FailureOr<RankedTensorType> verifySplit(CollectiveOpInterface op,
                                        RankedTensorType type, int64_t dim);

/// Fails quietly if `expected` has failed.
LogicalResult verifyResult(Operation *op, Value result,
                           FailureOr<RankedTensorType> expected);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_DIALECT_COMMFUSE_VERIFIERS_H
