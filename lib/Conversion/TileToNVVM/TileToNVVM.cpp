//===- TileToNVVM.cpp - The tile ops, for the module's chip ---------------===//

#include "Patterns.h"

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Target/Chips.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

#include <numbers>

namespace mlir::commfuse {
#define GEN_PASS_DEF_CONVERTTILETONVVM
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static void approximate(Operation *op) {
  if (!isa<math::ExpOp, arith::DivFOp>(op) ||
      !op->getResult(0).getType().isF32())
    return;
  IRRewriter rewriter(op);
  Type f32 = rewriter.getF32Type();
  SmallVector<Value> operands(op->getOperands());
  StringRef intrinsic = "llvm.nvvm.div.full";
  if (isa<math::ExpOp>(op)) {
    Value log2e = arith::ConstantOp::create(
        rewriter, op->getLoc(), rewriter.getF32FloatAttr(std::numbers::log2e));
    operands[0] =
        arith::MulFOp::create(rewriter, op->getLoc(), operands[0], log2e);
    intrinsic = "llvm.nvvm.ex2.approx";
  }
  rewriter.replaceOpWithNewOp<LLVM::CallIntrinsicOp>(
      op, f32, rewriter.getStringAttr(intrinsic), operands);
}

/// An epilogue is repeated for each accumulator, so it becomes a function that
/// LLVM inlines once it is lowered.
static LogicalResult lowerEpilogue(tile::EpilogueOp op,
                                   PatternRewriter &rewriter) {
  Operation *yield = op.getBody()->getTerminator();
  Type stored = yield->getOperand(0).getType();
  auto function = LLVM::LLVMFuncOp::create(
      rewriter, op.getLoc(), op.getSymName(),
      LLVM::LLVMFunctionType::get(
          stored, llvm::to_vector(op.getBody()->getArgumentTypes())),
      LLVM::Linkage::Internal);
  function.setAlwaysInline(true);
  rewriter.setInsertionPoint(yield);
  rewriter.replaceOpWithNewOp<LLVM::ReturnOp>(yield, yield->getOperand(0));
  rewriter.inlineRegionBefore(op.getRegion(), function.getBody(),
                              function.end());
  rewriter.eraseOp(op);
  return success();
}

static LogicalResult lowerApply(tile::ApplyOp op, PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<LLVM::CallOp>(
      op, op.getType(), op.getEpilogueAttr(), op.getValues());
  return success();
}

static LogicalResult checkLowerable(Operation *op, const Chip &chip) {
  if (isa_and_present<tile::TileDialect>(op->getDialect()) &&
      !isa<tile::EpilogueOp, tile::YieldOp>(op) &&
      !op->getParentOfType<LLVM::LLVMFuncOp>())
    return op->emitOpError("must be inside an llvm.func");
  if (auto loop = dyn_cast<tile::LoopOp>(op);
      loop && loop.getSpecialized() && chip.capability < kSm90.capability)
    return op->emitOpError()
           << "has specialized warps, which need " << kSm90.name
           << ", and the module's target is " << chip.name;
  return success();
}

namespace {
struct ConvertTileToNVVMPass
    : mlir::commfuse::impl::ConvertTileToNVVMBase<ConvertTileToNVVMPass> {
  void runOnOperation() override {
    gpu::GPUModuleOp kernels = getOperation();
    const Chip &chip = getChip(kernels);
    if (kernels
            .walk([&](Operation *op) {
              return WalkResult(checkLowerable(op, chip));
            })
            .wasInterrupted())
      return signalPassFailure();
    SymbolTable symbols(kernels);
    kernels.walk([&](tile::ApplyOp apply) {
      if (auto epilogue = symbols.lookup<tile::EpilogueOp>(apply.getEpilogue()))
        (void)kernel::lowerActivation(apply, epilogue);
    });
    for (auto epilogue : kernels.getOps<tile::EpilogueOp>())
      if (!epilogue.getBody()->getTerminator()->getOperand(0).getType().isF32())
        epilogue.walk(approximate);

    RewritePatternSet structured(&getContext()), simple(&getContext());
    structured.add(kernel::lowerLoop)
        .add(kernel::lowerAwait)
        .add(lowerEpilogue);
    kernel::populateSynchronizationPatterns(simple);
    simple.add(lowerApply);
    walkAndApplyPatterns(kernels, std::move(structured));
    walkAndApplyPatterns(kernels, std::move(simple));
  }
};
} // namespace
