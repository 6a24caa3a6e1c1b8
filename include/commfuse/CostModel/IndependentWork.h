//===- IndependentWork.h - What could hide a collective ---------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_INDEPENDENTWORK_H
#define COMMFUSE_COSTMODEL_INDEPENDENTWORK_H

#include "commfuse/CostModel/CostModel.h"

namespace mlir::commfuse {

/// Foresees, for decisions that come before the schedule, what the scheduler
/// will be able to run during a collective. It looks only so far each way, so
/// that planning stays linear.
class IndependentWork {
public:
  explicit IndependentWork(const CostModel &model) : model(model) {}

  /// The time of the unclaimed local ops that neither feed `collective` nor
  /// need it. It stops counting once they would hide the library's call.
  double findUs(Operation *collective) const;

  /// Keeps other collectives from counting on the same ops.
  void claim(Operation *collective);

private:
  /// Returns the time of the ops that it passes to `use`.
  double visit(Operation *collective,
               function_ref<void(Operation *)> use) const;

  const CostModel &model;
  DenseSet<Operation *> claimed;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_INDEPENDENTWORK_H
