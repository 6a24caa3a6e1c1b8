//===- CodeGen.h - From the LLVM dialect to machine code --------*- C++ -*-===//
//
// Each function reports its own failures as diagnostics.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_PIPELINES_CODEGEN_H
#define COMMFUSE_LIB_PIPELINES_CODEGEN_H

#include "commfuse/Target/Chips.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/CodeGen.h"

namespace mlir::commfuse {

struct Machine {
  std::string triple, cpu, features;
};

/// Names the first op that no lowering has handled, if there is one.
std::unique_ptr<llvm::Module> translate(Operation *module,
                                        llvm::LLVMContext &context);

/// Optimizes `module` and returns its object file or assembly.
FailureOr<std::string> emitCode(llvm::Module &module, const Machine &machine,
                                llvm::CodeGenFileType type, Location loc);

/// Runs `program ARGUMENTS... -o OUTPUT` on a file holding `input`, which comes
/// first among the arguments, and returns the output.
llvm::Expected<std::string> runTool(StringRef program, StringRef input,
                                    StringRef inputSuffix,
                                    ArrayRef<StringRef> arguments);

/// Links an object file with the C library. The build chooses the linker.
llvm::Expected<std::string> linkSharedObject(StringRef object);

struct KernelCode {
  std::string ptx;
  /// Null if there is no PTX.
  const Chip *chip = nullptr;
  /// Both are empty without a CUDA toolkit.
  std::string cubin, cubinArch;
};

/// `kernels` is a lowered `gpu.module`.
FailureOr<std::string> emitPtx(Operation *kernels, const Chip &chip);
/// Adds the cubin for the chip `arch`, if there is a toolkit.
void assemble(KernelCode &code, StringRef arch, Location loc);

/// The best level of the manifest's `host_cpu` that this machine runs.
StringRef detectHostCpu();

/// Links the lowered host code with data symbols, given as names and bytes.
FailureOr<std::string>
linkProgram(ModuleOp host, StringRef hostCpu,
            ArrayRef<std::pair<StringRef, StringRef>> symbols);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_PIPELINES_CODEGEN_H
