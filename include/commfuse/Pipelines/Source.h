//===- Source.h - From a user's text to a module ----------------*- C++ -*-===//

#ifndef COMMFUSE_PIPELINES_SOURCE_H
#define COMMFUSE_PIPELINES_SOURCE_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

namespace mlir::commfuse {

/// Refuses a file that is beyond the limits. "-" is standard input.
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>> readSource(StringRef path);

/// Parses text or bytecode in a context of its own, and returns what `produce`
/// makes of the module. All diagnostics go to `diagnostics`.
FailureOr<std::string>
processSource(StringRef text, StringRef name, raw_ostream &diagnostics,
              function_ref<FailureOr<std::string>(ModuleOp)> produce);

} // namespace mlir::commfuse

#endif // COMMFUSE_PIPELINES_SOURCE_H
