//===- Buffers.h - What the ops share in bufferization ----------*- C++ -*-===//

#ifndef COMMFUSE_DIALECT_COMMFUSE_BUFFERS_H
#define COMMFUSE_DIALECT_COMMFUSE_BUFFERS_H

#include "mlir/Dialect/Bufferization/IR/BufferizableOpInterface.h"

namespace mlir::commfuse {

/// The op's operands, with a buffer for each tensor.
inline FailureOr<SmallVector<Value>>
getOperandBuffers(RewriterBase &rewriter, Operation *op,
                  const bufferization::BufferizationOptions &options,
                  bufferization::BufferizationState &state) {
  SmallVector<Value> operands;
  for (Value operand : op->getOperands()) {
    FailureOr<Value> buffer = isa<TensorType>(operand.getType())
                                  ? getBuffer(rewriter, operand, options, state)
                                  : operand;
    if (failed(buffer))
      return failure();
    operands.push_back(*buffer);
  }
  return operands;
}

} // namespace mlir::commfuse

#endif // COMMFUSE_DIALECT_COMMFUSE_BUFFERS_H
