//===- ScheduleTimeline.h - The time of a schedule --------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_COSTMODEL_SCHEDULETIMELINE_H
#define COMMFUSE_LIB_COSTMODEL_SCHEDULETIMELINE_H

#include "commfuse/CostModel/CostModel.h"

namespace mlir::commfuse {

/// Of the first alternative that the model's target can run at that batch, as
/// that member sees it.
ScheduleTimes timeSchedule(const CostModel &model, sched::ScheduleOp schedule,
                           int64_t batch, int64_t member);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_COSTMODEL_SCHEDULETIMELINE_H
