//===- Report.h - How well a profile matches measurements -------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_CALIBRATE_REPORT_H
#define COMMFUSE_TOOLS_CALIBRATE_REPORT_H

#include "Measurement.h"

#include "llvm/Support/JSON.h"

namespace mlir::commfuse {

/// A line for each series of rows, and one for all.
void printErrors(const TargetProfile &profile, const Measurements &measured,
                 raw_ostream &out);

/// The same totals, and every row.
llvm::json::Value describeErrors(const TargetProfile &profile,
                                 const Measurements &measured);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_CALIBRATE_REPORT_H
