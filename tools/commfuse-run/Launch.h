//===- Launch.h - Start the ranks and wait for them -------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_LAUNCH_H
#define COMMFUSE_TOOLS_RUN_LAUNCH_H

#include "Inputs.h"
#include "Launcher.h"
#include "Outcome.h"

namespace commfuse::run {

/// Throws if the run names ranks that the program lacks, cannot fit on this
/// machine, or does not suit the launcher.
void checkFeasible(const Options &options, const Entry &entry,
                   const Inputs &inputs,
                   const std::optional<Launcher> &launcher);

/// Starts all ranks.
Outcome launch(const Options &options, const Entry &entry,
               const Inputs &inputs);

/// Runs this process's rank, on one of the machine's `gpus` if it needs one.
/// Only rank 0 gets the outcome.
Outcome join(const Launcher &launcher, int gpus, const Options &options,
             const Entry &entry, const Inputs &inputs);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_LAUNCH_H
