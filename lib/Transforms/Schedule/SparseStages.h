//===- SparseStages.h - The stages of a loop over batches -------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_SCHEDULE_SPARSESTAGES_H
#define COMMFUSE_LIB_TRANSFORMS_SCHEDULE_SPARSESTAGES_H

#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::commfuse {

/// Lists of the body's ops, each in the body's order. An op without effects may
/// be in several.
struct SparseStages {
  using Ops = SmallVector<Operation *>;

  /// Sets `obstacle` if the loop cannot be pipelined.
  explicit SparseStages(scf::ForOp loop);

  std::string obstacle;
  /// These two run a trip early: what leads to the last exchanges of ids, and
  /// those exchanges.
  Ops beforeDistribution, distribution;
  /// From there to the lookups.
  Ops beforeLookups;
  /// With the exchanges that take only their results.
  Ops lookups;
  Ops dense;
  /// This runs a trip late.
  Ops optimizer;

  /// What the early ops pass on to their trip, and a trip to its late ops.
  SetVector<Value> fetched, saved;
  /// For each of the loop's carried values, whether the optimizer gives it.
  SmallVector<bool> isLate;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_SCHEDULE_SPARSESTAGES_H
