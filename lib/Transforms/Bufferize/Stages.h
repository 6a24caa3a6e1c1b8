//===- Stages.h - What the lowering passes need of their input --*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_STAGES_H
#define COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_STAGES_H

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir::commfuse {

/// For passes that change the signatures of the functions that have a body.
inline LogicalResult verifyInlined(ModuleOp module) {
  SymbolTableCollection symbols;
  WalkResult walk = module.walk([&](func::CallOp call) -> WalkResult {
    if (symbols
            .lookupNearestSymbolFrom<func::FuncOp>(call, call.getCalleeAttr())
            .isExternal())
      return success();
    return emitError(call.getLoc()) << "this call must be inlined first";
  });
  return failure(walk.wasInterrupted());
}

/// For passes that add schedules, which nested symbol tables would not find.
inline LogicalResult verifyOneModule(ModuleOp module) {
  for (Operation &op : module)
    if (isa<ModuleOp>(op))
      return emitError(op.getLoc())
             << "a nested module must be lowered by itself";
  return success();
}

/// Whether `op` is on buffers, of elements that a program may hold.
inline LogicalResult verifyBufferized(Operation *op) {
  SmallVector<Type> types(op->getOperandTypes());
  llvm::append_range(types, op->getResultTypes());
  if (auto function = dyn_cast<func::FuncOp>(op))
    llvm::append_range(types, function.getArgumentTypes());
  for (Type type : types) {
    if (isa<TensorType>(type))
      return emitError(op->getLoc()) << "this op must be bufferized first";
    if (auto buffer = dyn_cast<BaseMemRefType>(type);
        buffer && !buffer.getElementType().isSignlessIntOrIndexOrFloat())
      return emitError(op->getLoc()) << "unsupported type " << type;
  }
  return success();
}

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_STAGES_H
