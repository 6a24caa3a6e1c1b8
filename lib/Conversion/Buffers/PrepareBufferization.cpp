//===- PrepareBufferization.cpp -------------------------------------------===//

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_PREPAREBUFFERIZATION
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static MemRefType getBufferType(Value tensor) {
  auto type = cast<RankedTensorType>(tensor.getType());
  return MemRefType::get(type.getShape(), type.getElementType());
}

static void passInBuffers(func::FuncOp function, IRRewriter &rewriter) {
  Block &body = function.front();
  Operation *exit = body.getTerminator();
  SmallVector<DictionaryAttr> attributes;
  auto describe = [&](Value tensor, bool isResult) {
    NamedAttrList list;
    if (varies(tensor))
      list.set(kMaxSizeAttr, rewriter.getI64IntegerAttr(*findBound(tensor)));
    if (isResult)
      list.set(kResultArgumentAttr, rewriter.getUnitAttr());
    attributes.push_back(list.getDictionary(function.getContext()));
  };
  for (Value argument : body.getArguments())
    describe(argument, /*isResult=*/false);
  for (Value result : exit->getOperands())
    describe(result, /*isResult=*/true);

  rewriter.setInsertionPointToStart(&body);
  for (BlockArgument argument : body.getArguments()) {
    Type tensorType = argument.getType();
    argument.setType(getBufferType(argument));
    auto tensor = bufferization::ToTensorOp::create(
        rewriter, argument.getLoc(), tensorType, argument, /*restrict=*/true,
        /*writable=*/false);
    rewriter.replaceAllUsesExcept(argument, tensor, tensor);
  }

  rewriter.setInsertionPoint(exit);
  for (Value result : exit->getOperands()) {
    Value buffer = body.addArgument(getBufferType(result), exit->getLoc());
    bufferization::MaterializeInDestinationOp::create(
        rewriter, exit->getLoc(), Type(), result, buffer, /*restrict=*/true,
        /*writable=*/true);
  }
  exit->setOperands({});
  function.removeResAttrsAttr();
  function.setFunctionType(
      rewriter.getFunctionType(body.getArgumentTypes(), {}));
  function.setAllArgAttrs(attributes);
}

static void replaceSplatByFill(arith::ConstantOp op, IRRewriter &rewriter) {
  auto splat = dyn_cast<SplatElementsAttr>(op.getValue());
  if (!splat)
    return;
  rewriter.setInsertionPoint(op);
  Value scalar = arith::ConstantOp::create(
      rewriter, op.getLoc(), cast<TypedAttr>(splat.getSplatValue<Attribute>()));
  Value init = tensor::EmptyOp::create(rewriter, op.getLoc(), op.getType(),
                                       ValueRange());
  rewriter.replaceOpWithNewOp<linalg::FillOp>(op, scalar, init);
}

namespace {
struct PrepareBufferizationPass
    : mlir::commfuse::impl::PrepareBufferizationBase<PrepareBufferizationPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock() ||
        !llvm::all_of(llvm::concat<const Type>(function.getArgumentTypes(),
                                               function.getResultTypes()),
                      llvm::IsaPred<RankedTensorType>)) {
      function.emitOpError()
          << "must have one block, and take and give tensors";
      return signalPassFailure();
    }
    if (failed(verifyBounds(function)))
      return signalPassFailure();
    IRRewriter rewriter(&getContext());
    function.walk([&](linalg::SoftmaxOp op) {
      rewriter.setInsertionPoint(op);
      rewriter.replaceOp(op, *op.decomposeOperation(rewriter));
    });
    function.walk(
        [&](arith::ConstantOp op) { replaceSplatByFill(op, rewriter); });
    passInBuffers(function, rewriter);
  }
};
} // namespace
