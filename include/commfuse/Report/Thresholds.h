//===- Thresholds.h - The all-reduce algorithm for each size ----*- C++ -*-===//

#ifndef COMMFUSE_REPORT_THRESHOLDS_H
#define COMMFUSE_REPORT_THRESHOLDS_H

#include "commfuse/CostModel/AllReduces.h"

#include "llvm/Support/JSON.h"

namespace mlir::commfuse {

/// For a sum of bf16 from the caller's buffer to the caller's buffer, with
/// nothing beside it. All times are predictions.
class Thresholds {
public:
  /// `profile` and `context` must outlive this.
  static llvm::Expected<Thresholds> make(MLIRContext *context,
                                         const TargetProfile &profile,
                                         int64_t ranks, bool deterministic);

  llvm::json::Value toJson() const;
  void print(raw_ostream &out) const;

private:
  Thresholds(AllReduceModel reduce, SmallVector<Algorithm> candidates);

  int64_t countMultiprocessors(Exchange exchange) const;

  AllReduceModel reduce;
  SmallVector<Algorithm> candidates;
  AlgorithmsAttr choices;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_REPORT_THRESHOLDS_H
