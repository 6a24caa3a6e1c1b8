//===- Machine.h - Measuring the machine at hand ----------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_CALIBRATE_MACHINE_H
#define COMMFUSE_TOOLS_CALIBRATE_MACHINE_H

#include "Measurement.h"

namespace mlir::commfuse {

struct MachineOptions {
  /// The path of commfuse-run.
  std::string runner;
  bool onGpus;
  int64_t ranks;
  int64_t maxBytes;
};

/// Times small programs, and shows the progress on standard error.
llvm::Error measureMachine(const MachineOptions &options, Measurements &into);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_CALIBRATE_MACHINE_H
