//===- Branches.h - An scf.if from two callbacks ----------------*- C++ -*-===//

#ifndef COMMFUSE_SUPPORT_BRANCHES_H
#define COMMFUSE_SUPPORT_BRANCHES_H

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::commfuse {

/// The callbacks emit through `builder`. `otherwise` may be null.
inline void createBranch(ImplicitLocOpBuilder &builder, Value condition,
                         function_ref<void()> body,
                         function_ref<void()> otherwise) {
  auto branch =
      scf::IfOp::create(builder, condition, static_cast<bool>(otherwise));
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPoint(branch.thenYield());
  body();
  if (!otherwise)
    return;
  builder.setInsertionPoint(branch.elseYield());
  otherwise();
}

} // namespace mlir::commfuse

#endif // COMMFUSE_SUPPORT_BRANCHES_H
