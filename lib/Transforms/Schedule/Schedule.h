//===- Schedule.h - An order that hides collectives -------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_SCHEDULE_SCHEDULE_H
#define COMMFUSE_LIB_TRANSFORMS_SCHEDULE_SCHEDULE_H

#include "commfuse/CostModel/CostModel.h"

namespace mlir::commfuse {

struct Step {
  enum Kind { Run, Start, Wait };

  Kind kind;
  Operation *op;
  /// For a wait: the local work since its start.
  double meanwhileUs = 0;
};

/// Reorders some ops that follow each other, and splits their collectives into
/// starts and waits. Collectives keep their order. At no point is more than
/// `memoryBytes` live that would not be in the order written.
class Schedule {
public:
  Schedule(Block &block, Block::iterator begin, Block::iterator end,
           int64_t memoryBytes, const CostModel &model);

  /// If not, `apply` gains nothing.
  bool hasStarts() const;
  ArrayRef<Step> getSteps() const { return steps; }

  void apply();
  void undo();

private:
  Block &block;
  Block::iterator end;
  SmallVector<Operation *> written;
  SmallVector<Step> steps;
  llvm::MapVector<Operation *, StartOp> starts;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_SCHEDULE_SCHEDULE_H
