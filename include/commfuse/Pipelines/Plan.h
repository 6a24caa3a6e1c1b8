//===- Plan.h - The decisions about a program -------------------*- C++ -*-===//

#ifndef COMMFUSE_PIPELINES_PLAN_H
#define COMMFUSE_PIPELINES_PLAN_H

#include "commfuse/Pipelines/Pipelines.h"
#include "commfuse/Transforms/Decision.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/JSON.h"

namespace mlir::commfuse {

/// All times are predictions.
struct Plan {
  struct Entry {
    Decision decision;
    Location loc;
  };

  struct Function {
    std::string name;
    double timeUs;
    /// With library GEMMs and collectives, one after another.
    double baselineTimeUs;
    /// In source order.
    std::vector<Entry> entries;
  };

  std::string target;
  int64_t ranks;
  std::vector<Function> functions;

  /// Optimizes `module`, and collects the remarks. Replaces any remark engine
  /// of its context.
  static FailureOr<Plan> make(ModuleOp module, const Choices &choices);

  llvm::json::Value toJson() const;
  void print(raw_ostream &out) const;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_PIPELINES_PLAN_H
