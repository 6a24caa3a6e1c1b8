//===- Programs.h - The programs that a run needs ---------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_PROGRAMS_H
#define COMMFUSE_TOOLS_RUN_PROGRAMS_H

#include "Options.h"
#include "Support.h"

namespace commfuse::run {

/// A loaded program, and the function of it to call.
struct Entry {
  const CommfuseProgramInfo &info() const {
    return *commfuseGetProgramInfo(program.get());
  }

  OwnedProgram program;
  std::string name;
  std::vector<VaryingType> arguments, results;
  int64_t maxBatch;
  /// Those that run: one if the others are emulated.
  int ranks;
};

/// Compiles the file first if it is MLIR.
Entry loadEntry(const Options &options);

/// The same function, unfused and for the CPU.
Entry loadReference(const Options &options, const Entry &entry);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_PROGRAMS_H
