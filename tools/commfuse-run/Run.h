//===- Run.h - The steps of a run, in order ---------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_RUN_H
#define COMMFUSE_TOOLS_RUN_RUN_H

#include "Options.h"

namespace commfuse::run {

/// Writes files and prints only after everything else has succeeded.
void run(Options options);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_RUN_H
