//===- Measurements.h - The names of measured ops ---------------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_MEASUREMENTS_H
#define COMMFUSE_COSTMODEL_MEASUREMENTS_H

#include "commfuse/CostModel/Collectives.h"
#include "commfuse/CostModel/TargetProfile.h"
#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// The names are stored in users' profiles, and so never change.
MeasuredOp nameForMeasuring(const Fusion &fusion, int64_t batch);
/// For any but an all-reduce.
MeasuredOp nameForMeasuring(const Collective &collective);
MeasuredOp nameForMeasuring(Reduction reduction, Type element, bool hasNorm,
                            int64_t members, int64_t bytes);

/// What a fused op takes on the CPUs of one machine.
constexpr StringLiteral kSharedMemoryCandidate = "shared memory";

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_MEASUREMENTS_H
