//===- Launch.h - Start the ranks and wait for them -------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_LAUNCH_H
#define COMMFUSE_TOOLS_RUN_LAUNCH_H

#include "Inputs.h"
#include "Outcome.h"

namespace commfuse::run {

/// Throws if this is one of several processes that a launcher has started, each
/// of which would run all ranks.
void checkLauncher();

/// Throws if the run names ranks that the program lacks, or cannot fit on this
/// machine.
void checkFeasible(const Options &options, const Entry &entry,
                   const Inputs &inputs);

Outcome launch(const Options &options, const Entry &entry,
               const Inputs &inputs);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_LAUNCH_H
