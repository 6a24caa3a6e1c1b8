//===- Pipelines.cpp - The passes in order --------------------------------===//

#include "commfuse/Pipelines/Pipelines.h"
#include "Transforms/Check/CheckInlinedSize.h"
#include "Conversion/SchedToLLVM/OutlineLoops.h"

#include "commfuse/Conversion/Passes.h"

#include "mlir/Conversion/AffineToStandard/AffineToStandard.h"
#include "mlir/Conversion/ConvertToLLVM/ToLLVMPass.h"
#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/MathToLibm/MathToLibm.h"
#include "mlir/Conversion/NVVMToLLVM/NVVMToLLVM.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/Affine/Transforms/Passes.h"
#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Dialect/Bufferization/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/Passes.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Dialect/MemRef/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace mlir::commfuse;

static void addCleanup(OpPassManager &pm) {
  pm.addPass(createCanonicalizerPass());
  pm.addPass(createCSEPass());
}

void mlir::commfuse::buildOptimizePipeline(OpPassManager &pm,
                                           const Choices &choices) {
  // Import. Nothing is folded before the check has seen it.
  pm.addPass(createConvertShardToCommFuse());
  pm.addPass(createCheckInlinedSize());
  pm.addPass(createInlinerPass({}, [](OpPassManager &) {}));
  pm.addPass(createSymbolDCEPass());
  pm.addPass(createCheckProgram());
  pm.addNestedPass<func::FuncOp>(createBoundSizes());
  pm.addPass(createConvertLinalgToCommFuse());

  // Normalize.
  pm.addPass(createConvertElementwiseToLinalgPass());
  pm.addPass(createLinalgGeneralizeNamedOpsPass());
  pm.addNestedPass<func::FuncOp>(createBoundSizes());
  addCleanup(pm);
  pm.addPass(createSeeThroughViews());
  // Equal casts and views of one value merge, and then its gathers can.
  pm.addPass(createCSEPass());
  bool overlaps = choices.overlap != OverlapMode::Never;
  pm.addPass(createRewriteGathersAndScatters(
      {choices.target, choices.fuse, overlaps}));
  addCleanup(pm);
  // Before the elementwise ops merge, which would hide the residual.
  bool keepsAllReduces =
      choices.deterministic || choices.allReduce != AllReduceMode::Auto;
  pm.addPass(
      createRewriteAllReduces({choices.target, choices.fuse, keepsAllReduces}));

  // A GEMM that took in a narrow bias has left an arith op to widen it.
  pm.addPass(createConvertElementwiseToLinalgPass());
  pm.addNestedPass<func::FuncOp>(createBoundSizes());
  pm.addPass(createLinalgElementwiseOpFusionPass());
  // Upstream's passes ask tensors for their sizes, which would count as uses.
  pm.addNestedPass<func::FuncOp>(createBoundSizes());
  addCleanup(pm);

  // Decide.
  pm.addPass(createFuseAllGatherGemm({choices.target, choices.fuse, overlaps}));
  pm.addPass(
      createFuseGemmReduceScatter({choices.target, choices.fuse, overlaps}));
  auto addLastDecisions = [=](OpPassManager &last) {
    last.addPass(createChooseCollectives({choices.target, choices.allReduce,
                                          choices.deterministic, choices.fuse,
                                          overlaps}));
    last.addPass(createChooseGemmKernels({choices.target, choices.gemm}));
    last.addPass(
        createPipelineEmbeddings({choices.target, choices.lookupOrder,
                                  choices.overlap, choices.overlapMemory}));
    last.addPass(createOverlapCollectives(
        {choices.target, choices.overlap, choices.overlapMemory}));
  };
  pm.addPass(createGroupAllToAllsBefore({choices.target, choices.fuse, overlaps,
                                         choices.group, choices.groupThreshold},
                                        addLastDecisions));
  addLastDecisions(pm);
}

void mlir::commfuse::buildLowerPipeline(OpPassManager &pm, bool forGpu) {
  pm.addPass(createConvertCommFuseToLaunches({forGpu}));
  if (forGpu)
    pm.addPass(createFuseEpilogues());
  pm.addPass(createWidenSums());
  pm.addPass(createPrepareBufferization());
  pm.addPass(bufferization::createEmptyTensorEliminationPass());
  bufferization::OneShotBufferizePassOptions bufferize;
  bufferize.allowReturnAllocsFromLoops = true;
  pm.addPass(bufferization::createOneShotBufferizePass(bufferize));
  // Twice: equal slices must merge before a copy between them can fold.
  addCleanup(pm);
  addCleanup(pm);
  pm.addNestedPass<func::FuncOp>(createLegalizeBuffers({forGpu}));
  pm.addPass(createExpandSwitches());
  pm.addPass(createPlanArenas());
  if (!forGpu)
    return;
  pm.addPass(createOutlineKernels());
  pm.addPass(createConvertCommFuseToNVVM());
}

/// Leaves scalar arithmetic, loads, stores and branches.
static void addScalarLowering(OpPassManager &pm, bool hasBFloat16) {
  pm.addPass(memref::createExpandStridedMetadataPass());
  pm.addPass(affine::createAffineExpandIndexOpsPass());
  pm.addPass(createLowerAffinePass());
  pm.addPass(math::createMathExtendToSupportedTypes());
  pm.addPass(createExpandMath());
  if (!hasBFloat16)
    pm.addPass(arith::createArithEmulateUnsupportedFloats({{"bf16"}}));
  pm.addPass(arith::createArithExpandOpsPass({/*includeBf16=*/!hasBFloat16}));
  pm.addPass(createSCFToControlFlowPass());
}

void mlir::commfuse::buildKernelPipeline(OpPassManager &pm) {
  addScalarLowering(pm, /*hasBFloat16=*/true);
  ConvertGpuOpsToNVVMOpsOptions options;
  options.useBarePtrCallConv = true;
  pm.addPass(createConvertGpuOpsToNVVMOps(options));
  pm.addPass(createConvertNVVMToLLVMPass());
  pm.addPass(createReconcileUnrealizedCastsPass());
}

void mlir::commfuse::buildHostLoopsPipeline(OpPassManager &pm) {
  pm.addPass(createOutlineLoops());
  pm.addPass(createConvertLinalgToLoopsPass());
  addScalarLowering(pm, /*hasBFloat16=*/false);
}

void mlir::commfuse::buildHostLLVMPipeline(OpPassManager &pm) {
  pm.addPass(createConvertCommFuseToLLVM());
  pm.addPass(createConvertMathToLibmPass());
  pm.addPass(createConvertToLLVMPass());
  pm.addPass(createReconcileUnrealizedCastsPass());
}
