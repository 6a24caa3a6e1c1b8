//===- SystemLinker.cpp - Link with the system's C compiler ---------------===//

#include "CodeGen.h"

#include "llvm/Support/Program.h"

llvm::Expected<std::string> mlir::commfuse::linkSharedObject(StringRef object) {
  llvm::ErrorOr<std::string> linker = llvm::sys::findProgramByName("cc");
  if (!linker)
    return llvm::createStringError(
        "linking needs a C compiler, but there is no 'cc' on the PATH");
  return runTool(*linker, object, "o",
                 {"-shared", "-Wl,--no-undefined,--as-needed", "-lm"});
}
