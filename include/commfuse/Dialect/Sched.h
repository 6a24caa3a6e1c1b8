//===- Sched.h - The sched dialect ------------------------------*- C++ -*-===//

#ifndef COMMFUSE_DIALECT_SCHED_H
#define COMMFUSE_DIALECT_SCHED_H

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Interfaces/FunctionInterfaces.h"

#include "commfuse/Dialect/Sched/SchedDialect.h.inc"
#include "commfuse/Dialect/Sched/SchedEnums.h.inc"

#define GET_ATTRDEF_CLASSES
#include "commfuse/Dialect/Sched/SchedAttrs.h.inc"

#define GET_TYPEDEF_CLASSES
#include "commfuse/Dialect/Sched/SchedTypes.h.inc"

#include "commfuse/Dialect/Sched/SchedInterfaces.h.inc"

#define GET_OP_CLASSES
#include "commfuse/Dialect/Sched/SchedOps.h.inc"

namespace mlir::commfuse::sched {

/// Lets One-Shot Bufferize handle `execute` and `join`.
void registerBufferizationModels(DialectRegistry &registry);

} // namespace mlir::commfuse::sched

#endif // COMMFUSE_DIALECT_SCHED_H
