//===- Version.h - What --version prints ------------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_COMMON_VERSION_H
#define COMMFUSE_TOOLS_COMMON_VERSION_H

#include "llvm/Config/llvm-config.h"
#include "llvm/Support/CommandLine.h"

namespace mlir::commfuse {

inline void setVersionPrinter() {
  llvm::cl::SetVersionPrinter([](llvm::raw_ostream &out) {
    out << "commfuse " COMMFUSE_VERSION ", with MLIR " LLVM_VERSION_STRING "\n";
  });
}

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_COMMON_VERSION_H
