//===- CheckInlinedSize.h - Bounds what the inliner makes -------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_CHECK_CHECKINLINEDSIZE_H
#define COMMFUSE_LIB_TRANSFORMS_CHECK_CHECKINLINEDSIZE_H

#include "mlir/Pass/Pass.h"

namespace mlir::commfuse {

/// Refuses a function that nested calls would multiply beyond the limit.
std::unique_ptr<Pass> createCheckInlinedSize();

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_CHECK_CHECKINLINEDSIZE_H
