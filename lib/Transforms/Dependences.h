//===- Dependences.h - What an op of a block needs --------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_DEPENDENCES_H
#define COMMFUSE_LIB_TRANSFORMS_DEPENDENCES_H

#include "commfuse/Dialect/CommFuse.h"
#include "mlir/Transforms/RegionUtils.h"

namespace mlir::commfuse {

inline bool isExchange(Operation *op) {
  return isa<AllToAllOp, AllToAllVOp>(op);
}

/// Its operands, and what its regions take from outside.
inline SetVector<Value> getInputs(Operation *op) {
  SetVector<Value> inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

/// The ops of its block that give those.
inline SmallVector<Operation *> getProducers(Operation *op) {
  SmallVector<Operation *> producers;
  for (Value input : getInputs(op))
    if (input.getDefiningOp() && input.getParentBlock() == op->getBlock())
      producers.push_back(input.getDefiningOp());
  return producers;
}

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_DEPENDENCES_H
