//===- LegalizeBuffers.cpp ------------------------------------------------===//

#include "HostLoads.h"
#include "Views.h"

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/Sched.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_LEGALIZEBUFFERS
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static Value allocateLike(OpBuilder &builder, Location loc, Value buffer) {
  auto type = cast<MemRefType>(buffer.getType());
  return memref::AllocOp::create(
      builder, loc, MemRefType::get(type.getShape(), type.getElementType()),
      createDynamicSizes(builder, loc, buffer));
}

/// A buffer made in one trip has the same address in the next, so it cannot be
/// carried over. Two buffers take turns instead, or else its contents are
/// copied. Bufferization has already copied any yielded value that aliases
/// another carried one.
static void pinCarriedBuffers(scf::ForOp loop) {
  Location loc = loop.getLoc();
  SmallVector<Value> spares, vacated;
  SmallVector<memref::AllocOp> replaced;
  for (BlockArgument carried : loop.getRegionIterArgs()) {
    OpOperand *yielded = loop.getTiedLoopYieldedValue(carried);
    if (!isa<MemRefType>(carried.getType()) || yielded->get() == carried)
      continue;
    OpBuilder builder(loop);
    OpOperand *init = loop.getTiedLoopInit(carried);
    Value home = allocateLike(builder, loc, carried);
    linalg::CopyOp::create(builder, loc, init->get(), home);
    init->set(
        builder.createOrFold<memref::CastOp>(loc, carried.getType(), home));

    auto made = yielded->get().getDefiningOp<memref::AllocOp>();
    if (made && made->getParentOp() == loop &&
        !llvm::is_contained(replaced, made)) {
      spares.push_back(allocateLike(builder, loc, carried));
      vacated.push_back(carried);
      replaced.push_back(made);
      continue;
    }
    builder.setInsertionPoint(yielded->getOwner());
    linalg::CopyOp::create(builder, loc, yielded->get(), home);
    yielded->set(carried);
  }
  if (spares.empty())
    return;
  IRRewriter rewriter(loop);
  (void)loop.replaceWithAdditionalYields(
      rewriter, spares, /*replaceInitOperandUsesInLoop=*/false,
      [&](OpBuilder &, Location, ArrayRef<BlockArgument> free) {
        for (auto [made, buffer] : llvm::zip_equal(replaced, free))
          rewriter.replaceOp(made, buffer);
        return vacated;
      });
}

/// `join` is null unless the op is only started. The host does not know the
/// address of a view that is `loaded`.
static void stageOperands(sched::ExecuteOp execute, sched::JoinOp join,
                          const DenseSet<Value> &loaded) {
  Location loc = execute.getLoc();
  for (OpOperand &operand : execute->getOpOperands()) {
    Value buffer = operand.get();
    if (!isa<MemRefType>(buffer.getType()) ||
        (isDense(buffer) && isAligned(buffer) && !loaded.contains(buffer)))
      continue;
    OpBuilder builder(execute);
    Value staged = allocateLike(builder, loc, buffer);
    operand.set(staged);
    if (execute.isDpsInput(&operand)) {
      linalg::CopyOp::create(builder, loc, buffer, staged);
      continue;
    }
    builder.setInsertionPointAfter(join ? join.getOperation() : execute);
    linalg::CopyOp::create(builder, loc, staged, buffer);
  }
  if (!join)
    return;
  join.getInputsMutable().assign(execute.getInputs());
  join.getOutputsMutable().assign(execute.getOutputs());
}

namespace {
struct LegalizeBuffersPass
    : mlir::commfuse::impl::LegalizeBuffersBase<LegalizeBuffersPass> {
  using Base::Base;

  void runOnOperation() override {
    if (failed(verifyBounds(getOperation())))
      return signalPassFailure();
    getOperation().walk(pinCarriedBuffers);
    DenseSet<Value> loaded;
    if (gpu)
      loaded = findLoadedValues(getOperation());
    getOperation().walk([&](Operation *op) {
      if (auto join = dyn_cast<sched::JoinOp>(op))
        stageOperands(join.getStart(), join, loaded);
      else if (auto execute = dyn_cast<sched::ExecuteOp>(op);
               execute && !execute.getToken())
        stageOperands(execute, nullptr, loaded);
    });
    getOperation().walk([](memref::CopyOp copy) {
      IRRewriter(copy).replaceOpWithNewOp<linalg::CopyOp>(
          copy, copy.getSource(), copy.getTarget());
    });
    if (!loaded.empty() && failed(sinkLoadedValues(getOperation())))
      signalPassFailure();
  }
};
} // namespace
