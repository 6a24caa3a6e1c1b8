//===- Fit.h - Fitting a profile to measurements ----------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_CALIBRATE_FIT_H
#define COMMFUSE_TOOLS_CALIBRATE_FIT_H

#include "Measurement.h"

namespace mlir::commfuse {

/// `base`, with the fields that `rows` bear on moved to match them.
TargetProfile fitProfile(TargetProfile base, ArrayRef<Measurement> rows);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_CALIBRATE_FIT_H
