//===- Frontend.h - What commfuse-plan and commfuse-compile share -*- C++ -*-=//

#ifndef COMMFUSE_TOOLS_COMMON_FRONTEND_H
#define COMMFUSE_TOOLS_COMMON_FRONTEND_H

#include "commfuse/Pipelines/Pipelines.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::commfuse {

/// A tool's own options join this category, so that --help shows them.
llvm::cl::OptionCategory &getToolCategory();

/// Parses the command line and the program that it names, and writes what
/// `produce` makes of them to `outputPath`, all or nothing. The target is empty
/// unless the user gave one. Returns the exit status.
int runFrontend(
    int argc, char **argv, StringRef overview, const std::string &outputPath,
    function_ref<FailureOr<std::string>(ModuleOp, Choices)> produce);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_COMMON_FRONTEND_H
