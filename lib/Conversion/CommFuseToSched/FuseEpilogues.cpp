//===- FuseEpilogues.cpp --------------------------------------------------===//

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"
#include "commfuse/Dialect/CommFuse/LinalgMatchers.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/Support/ScopedPrinter.h"

#include <numbers>

namespace mlir::commfuse {
#define GEN_PASS_DEF_FUSEEPILOGUES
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

/// The body of `op`, as a function of one element of `product`.
static LLVM::LLVMFuncOp createScalarFunction(linalg::LinalgOp op,
                                             Value product) {
  ImplicitLocOpBuilder builder(op.getLoc(), op.getContext());
  Type stored = getElementTypeOrSelf(op->getResult(0));
  auto function = LLVM::LLVMFuncOp::create(
      builder, "epilogue",
      LLVM::LLVMFunctionType::get(stored, getElementTypeOrSelf(product)),
      LLVM::Linkage::Internal);
  function.setAlwaysInline(true);
  builder.setInsertionPointToStart(function.addEntryBlock(builder));

  IRMapping mapping;
  for (OpOperand &operand : op->getOpOperands())
    if (operand.get() == product)
      mapping.map(op.getMatchingBlockArgument(&operand),
                  function.getArgument(0));
  for (Operation &scalar : *op.getBlock()) {
    for (Value operand : scalar.getOperands())
      if (!mapping.contains(operand))
        builder.clone(*operand.getDefiningOp(), mapping);
    if (isa<linalg::YieldOp>(scalar))
      LLVM::ReturnOp::create(builder, mapping.lookup(scalar.getOperand(0)));
    else
      builder.clone(scalar, mapping);
  }
  if (!stored.isF32())
    function.walk(approximate);
  return function;
}

namespace {
struct FuseEpiloguesPass
    : mlir::commfuse::impl::FuseEpiloguesBase<FuseEpiloguesPass> {
  void runOnOperation() override {
    namesByText.clear();
    if (failed(verifyBounds(getOperation())))
      return signalPassFailure();
    SmallVector<LaunchOp> launches;
    getOperation().walk([&](LaunchOp launch) {
      if (launch.getTile() && launch.getNumResults() != 0 &&
          launch.getKind() != LaunchKind::GemmReduceScatter)
        launches.push_back(launch);
    });
    for (LaunchOp launch : launches)
      for (unsigned index : llvm::seq(launch.getProductList().size()))
        absorbUser(launch, index);
  }

  void absorbUser(LaunchOp launch, unsigned index) {
    Value result = launch.getResult(index);
    auto user = cast_if_present<linalg::LinalgOp>(matchEpilogue(result));
    ProductAttr old = launch.getProductList()[index];
    if (!user || old.getEpilogue())
      return;

    Value finished = user->getResult(0);
    SmallVector<Attribute> products(launch.getProductsAttr().getValue());
    products[index] = ProductAttr::get(
        &getContext(), old.getM(), old.getN(), old.getK(), old.getInputType(),
        old.getResultType(), old.getTransposed(), old.getBias(),
        keepOnce(createScalarFunction(user, result)),
        getElementTypeOrSelf(finished));

    IRRewriter rewriter(launch);
    launch.setProductsAttr(rewriter.getArrayAttr(products));
    auto type = cast<RankedTensorType>(finished.getType());
    launch.getOutputsMutable()[index].set(
        createEmpty(rewriter, user.getLoc(), type,
                    getLargestType(result).getNumElements()));
    result.setType(type);
    rewriter.replaceOp(user, result);
  }

  StringAttr keepOnce(LLVM::LLVMFuncOp function) {
    auto [entry, isNew] = namesByText.try_emplace(llvm::to_string(function));
    if (!isNew) {
      function.erase();
      return entry->second;
    }
    entry->second =
        SymbolTable(getOrCreateKernelModule(getOperation())).insert(function);
    return entry->second;
  }

  llvm::StringMap<StringAttr> namesByText;
};
} // namespace
