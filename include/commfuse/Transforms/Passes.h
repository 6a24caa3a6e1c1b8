//===- Passes.h - Passes that check, normalize and decide -------*- C++ -*-===//

#ifndef COMMFUSE_TRANSFORMS_PASSES_H
#define COMMFUSE_TRANSFORMS_PASSES_H

#include "mlir/Pass/Pass.h"

namespace mlir::commfuse {

enum class FuseMode { Auto, Always, Never };
enum class AllReduceMode { Auto, Library, OneShot, TwoShot, Multimem };
enum class GemmMode { Auto, Library, Generated };

inline llvm::cl::ValuesClass getFuseModeValues() {
  return llvm::cl::values(
      clEnumValN(FuseMode::Auto, "auto",
                 "where the cost model predicts a gain"),
      clEnumValN(FuseMode::Always, "always", "wherever the target can"),
      clEnumValN(FuseMode::Never, "never", "nowhere"));
}

inline llvm::cl::ValuesClass getAllReduceModeValues() {
  return llvm::cl::values(
      clEnumValN(AllReduceMode::Auto, "auto", "the fastest available"),
      clEnumValN(AllReduceMode::Library, "library", "NCCL, or shared memory"),
      clEnumValN(AllReduceMode::OneShot, "one-shot", "not available"),
      clEnumValN(AllReduceMode::TwoShot, "two-shot", "not available"),
      clEnumValN(AllReduceMode::Multimem, "multimem", "not available"));
}

inline llvm::cl::ValuesClass getGemmModeValues() {
  return llvm::cl::values(
      clEnumValN(GemmMode::Auto, "auto", "the library, unless it has a tile"),
      clEnumValN(GemmMode::Library, "library", "cuBLASLt or oneDNN"),
      clEnumValN(GemmMode::Generated, "generated",
                 "a generated kernel wherever the target can"));
}

#define GEN_PASS_DECL
#include "commfuse/Transforms/Passes.h.inc"

#define GEN_PASS_REGISTRATION
#include "commfuse/Transforms/Passes.h.inc"

} // namespace mlir::commfuse

#endif // COMMFUSE_TRANSFORMS_PASSES_H
