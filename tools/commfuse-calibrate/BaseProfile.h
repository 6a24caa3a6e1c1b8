//===- BaseProfile.h - The machine that the measurements are of -*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_COMMFUSE_CALIBRATE_BASEPROFILE_H
#define COMMFUSE_TOOLS_COMMFUSE_CALIBRATE_BASEPROFILE_H

#include "Measurement.h"

namespace mlir::commfuse {

/// Links do not reveal the chip's rates, so those come from `target`, or if
/// that is empty from the built-in profile of the input's GPU.
llvm::Expected<TargetProfile> loadBaseProfile(StringRef target, StringRef files,
                                              const Measurements &measured);

/// Fails if the input's GPU is known to be another kind than that of `base`.
llvm::Error checkSameChip(const TargetProfile &base,
                          const Measurements &measured);

/// `given` is the user's, or 0.
llvm::Expected<int64_t> findRanksPerNode(const TargetProfile &base,
                                         ArrayRef<Measurement> rows,
                                         int64_t given);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_COMMFUSE_CALIBRATE_BASEPROFILE_H
