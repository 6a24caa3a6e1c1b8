//===- OutlineLoops.h - A function for each loop nest of a CPU --*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_OUTLINELOOPS_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_OUTLINELOOPS_H

#include "mlir/Pass/Pass.h"

namespace mlir::commfuse {

/// Moves each linalg op on buffers into a private function. Equal ones are kept
/// once. LLVM's time grows with the square of the loops in one function.
std::unique_ptr<Pass> createOutlineLoops();

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOLLVM_OUTLINELOOPS_H
