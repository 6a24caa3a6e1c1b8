//===- Pipelines.h - The passes in order ------------------------*- C++ -*-===//

#ifndef COMMFUSE_PIPELINES_PIPELINES_H
#define COMMFUSE_PIPELINES_PIPELINES_H

#include "commfuse/Transforms/Passes.h"

namespace mlir::commfuse {

/// What the user may choose.
struct Choices {
  std::string target = "h100-sxm";
  FuseMode fuse = FuseMode::Auto;
  AllReduceMode allReduce = AllReduceMode::Auto;
  GemmMode gemm = GemmMode::Auto;
  OverlapMode overlap = OverlapMode::Auto;
  int64_t overlapMemory = kDefaultOverlapMemory;
  /// An all-reduce gives a row the same bits whatever the size and algorithm.
  bool deterministic = false;
  GroupMode group = GroupMode::Auto;
  int64_t groupThreshold = kDefaultGroupThreshold;
  LookupOrder lookupOrder = LookupOrder::Auto;
};

/// From any accepted input to the commfuse dialect with all decisions made.
void buildOptimizePipeline(OpPassManager &pm, const Choices &choices);

/// From there to launches on buffers, and on GPUs a module of kernels.
void buildLowerPipeline(OpPassManager &pm, bool forGpu);

/// From a `gpu.module` to the LLVM and NVVM dialects.
void buildKernelPipeline(OpPassManager &pm);

/// From the host's functions to unstructured control flow, and then from that
/// to the LLVM dialect. The manifest is taken between the two.
void buildHostLoopsPipeline(OpPassManager &pm);
void buildHostLLVMPipeline(OpPassManager &pm);

/// Every dialect, extension and translation that the pipelines need.
void registerDialects(DialectRegistry &registry);

/// Makes the passes and pipelines known by name.
void registerPasses();

} // namespace mlir::commfuse

#endif // COMMFUSE_PIPELINES_PIPELINES_H
