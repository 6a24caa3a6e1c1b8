//===- Compile.h - From a module to program.so ------------------*- C++ -*-===//

#ifndef COMMFUSE_PIPELINES_COMPILE_H
#define COMMFUSE_PIPELINES_COMPILE_H

#include "commfuse/Pipelines/Pipelines.h"

#include "mlir/IR/BuiltinOps.h"

namespace mlir::commfuse {

enum class Device { Cpu, Cuda };
enum class Artifact { SharedObject, Ptx, Manifest, Tiles };

/// Returns the bytes of `artifact`, and leaves `module` lowered.
FailureOr<std::string> compile(ModuleOp module, Device device,
                               const Choices &choices,
                               Artifact artifact = Artifact::SharedObject);

} // namespace mlir::commfuse

#endif // COMMFUSE_PIPELINES_COMPILE_H
