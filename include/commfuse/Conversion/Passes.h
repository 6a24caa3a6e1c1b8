//===- Passes.h - Passes into and out of the dialect ------------*- C++ -*-===//

#ifndef COMMFUSE_CONVERSION_PASSES_H
#define COMMFUSE_CONVERSION_PASSES_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace mlir::gpu {
class GPUModuleOp;
} // namespace mlir::gpu

namespace mlir::commfuse {

/// Marks the buffer arguments that take results. The name is upstream's. A
/// number as its value is that of an argument whose buffer it may be.
constexpr StringLiteral kResultArgumentAttr = "bufferize.result";

#define GEN_PASS_DECL
#include "commfuse/Conversion/Passes.h.inc"

#define GEN_PASS_REGISTRATION
#include "commfuse/Conversion/Passes.h.inc"

} // namespace mlir::commfuse

#endif // COMMFUSE_CONVERSION_PASSES_H
