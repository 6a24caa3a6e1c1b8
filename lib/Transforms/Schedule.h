//===- Schedule.h - An order that hides collectives -------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_SCHEDULE_H
#define COMMFUSE_LIB_TRANSFORMS_SCHEDULE_H

#include "mlir/IR/Operation.h"

namespace mlir::commfuse {

struct Step {
  enum Kind { Run, Start, Wait };

  Kind kind;
  Operation *op;
  /// For a wait: the local work since its start.
  double meanwhileUs = 0;
};

/// Orders the ops of `block` but its terminator. Collectives keep their order.
/// At no point is more than `memoryBytes` live that would not be in the order
/// written.
SmallVector<Step> schedule(Block &block, int64_t memoryBytes,
                           function_ref<double(Operation *)> timeOf);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_SCHEDULE_H
