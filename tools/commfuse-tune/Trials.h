//===- Trials.h - A program of ops, each with all candidates ----*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_COMMFUSE_TUNE_TRIALS_H
#define COMMFUSE_TOOLS_COMMFUSE_TUNE_TRIALS_H

#include "commfuse/CostModel/CostModel.h"

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/JSON.h"

#include <set>

namespace mlir::commfuse {

class Trials {
public:
  /// A function that does nothing, since loading the program is all that
  /// counts.
  static constexpr StringLiteral kEntry = "nothing";

  /// `known` are the ops that have had their trial, and gains those of this
  /// one.
  Trials(ModuleOp program, const CostModel &model, std::set<MeasuredOp> &known);

  /// Takes the GEMMs and collectives of a module on which all is decided.
  void addOpsOf(ModuleOp decided);
  bool isEmpty() const { return subjects.empty(); }
  ModuleOp getModule() { return *module; }

  /// `tuning` is that of the run's report.
  llvm::Error record(const llvm::json::Array &tuning,
                     TargetProfile &into) const;

private:
  struct Subject {
    MeasuredOp largest;
    int64_t maxBatch;
  };

  /// Null if the op is known. Otherwise a copy, in a function of its own.
  Operation *isolate(Operation *op, Subject subject);
  void addGemm(Operation *op, const Fusion &fusion);
  void addAllReduce(AllReduceOpInterface op);
  void addCollective(PlainCollectiveOpInterface op);

  OwningOpRef<ModuleOp> module;
  const CostModel &model;
  std::set<MeasuredOp> &known;
  std::vector<Subject> subjects;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_COMMFUSE_TUNE_TRIALS_H
