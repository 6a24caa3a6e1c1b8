//===- PrepareBufferization.cpp -------------------------------------------===//

#include "Stages.h"
#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"
#include "commfuse/Dialect/Sched.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Bufferization/IR/Bufferization.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_PREPAREBUFFERIZATION
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

using ResultBuffer = std::pair<OpOperand *, Value>;

static MemRefType getBufferType(Value tensor) {
  auto type = cast<RankedTensorType>(tensor.getType());
  return MemRefType::get(type.getShape(), type.getElementType());
}

/// The earliest version of `table` in `region`, or the one that enters it. Sets
/// `isUpdated` if there is an embedding update on the way.
static Value traceUpdates(Value table, Region &region, bool &isUpdated) {
  for (OpResult result; table.getParentRegion() == &region &&
                        (result = dyn_cast<OpResult>(table));) {
    auto traceYield = [&](Region &nested) {
      Operation *yield = nested.front().getTerminator();
      return traceUpdates(yield->getOperand(result.getResultNumber()), nested,
                          isUpdated);
    };
    Value earlier;
    if (auto update = dyn_cast<sched::ExecuteOp>(result.getOwner());
        update && update.getInPlace()) {
      isUpdated = true;
      earlier = update.getTiedOpOperand(result)->get();
    } else if (auto loop = dyn_cast<scf::ForOp>(result.getOwner())) {
      OpOperand *init = loop.getTiedLoopInit(result);
      if (traceYield(loop.getRegion()) == loop.getTiedLoopRegionIterArg(init))
        earlier = init->get();
    } else if (auto choice = dyn_cast<scf::IfOp>(result.getOwner())) {
      Value first = traceYield(choice.getThenRegion());
      if (first == traceYield(choice.getElseRegion()))
        earlier = first;
    }
    if (!earlier)
      break;
    table = earlier;
  }
  return table;
}

/// A caller that passes one buffer for both saves the copy.
static void copyUnlessSame(OpBuilder &builder, Value from, Value to) {
  Location loc = from.getLoc();
  Value source =
      memref::ExtractAlignedPointerAsIndexOp::create(builder, loc, from);
  Value target =
      memref::ExtractAlignedPointerAsIndexOp::create(builder, loc, to);
  Value differ = arith::CmpIOp::create(builder, loc, arith::CmpIPredicate::ne,
                                       source, target);
  OpBuilder inside =
      scf::IfOp::create(builder, loc, differ).getThenBodyBuilder();
  memref::CopyOp::create(inside, loc, from, to);
}

/// Other values may come to live in a result's buffer. Bufferization sees that
/// the result overwrites them only if the destination is a tensor.
static void materializeResults(MutableArrayRef<ResultBuffer> results,
                               IRRewriter &rewriter) {
  // It gives up if such a value is read after that, as a later result. In this
  // order, a value that is a result is made in its own buffer.
  llvm::sort(results, [](ResultBuffer left, ResultBuffer right) {
    Operation *first = left.first->get().getDefiningOp(),
              *second = right.first->get().getDefiningOp();
    return first == second ? left.first < right.first
                           : first->isBeforeInBlock(second);
  });
  DenseMap<Value, Value> materialized;
  for (auto [result, buffer] : results) {
    OpBuilder atExit(result->getOwner());
    Value tensor = result->get();
    Value destination = bufferization::ToTensorOp::create(
        rewriter, buffer.getLoc(), tensor.getType(), buffer,
        /*restrict=*/true, /*writable=*/true);
    Value &source = materialized.try_emplace(tensor, tensor).first->second;
    source = bufferization::MaterializeInDestinationOp::create(
                 atExit, buffer.getLoc(), source, destination)
                 .getResult();
  }
}

static void passInBuffers(func::FuncOp function, IRRewriter &rewriter) {
  Block &body = function.front();
  Operation *exit = body.getTerminator();
  SmallVector<DictionaryAttr> attributes;
  auto describe = [&](Value tensor, Attribute resultMark) {
    NamedAttrList list;
    if (varies(tensor))
      list.set(kMaxSizeAttr, rewriter.getI64IntegerAttr(*findBound(tensor)));
    if (resultMark)
      list.set(kResultArgumentAttr, resultMark);
    attributes.push_back(list.getDictionary(function.getContext()));
  };
  SmallVector<BlockArgument> arguments(body.getArguments());
  for (Value argument : arguments)
    describe(argument, nullptr);
  // An embedding table lives in its result's buffer from the start.
  DenseMap<Value, Value> homes;
  SmallVector<ResultBuffer> plain, inPlace;
  for (OpOperand &result : exit->getOpOperands()) {
    Value buffer =
        body.addArgument(getBufferType(result.get()), exit->getLoc());
    bool isUpdated = false;
    auto table = dyn_cast<BlockArgument>(
        traceUpdates(result.get(), function.getBody(), isUpdated));
    bool isHome = table && isUpdated && homes.try_emplace(table, buffer).second;
    describe(result.get(),
             isHome
                 ? Attribute(rewriter.getI64IntegerAttr(table.getArgNumber()))
                 : rewriter.getUnitAttr());
    (isHome ? inPlace : plain).emplace_back(&result, buffer);
  }

  rewriter.setInsertionPointToStart(&body);
  for (BlockArgument argument : arguments) {
    Type tensorType = argument.getType();
    argument.setType(getBufferType(argument));
    Value home = homes.lookup(argument);
    auto tensor = bufferization::ToTensorOp::create(
        rewriter, argument.getLoc(), tensorType, home ? home : argument,
        /*restrict=*/true, /*writable=*/home != nullptr);
    rewriter.replaceAllUsesExcept(argument, tensor, tensor);
    if (OpBuilder before(tensor); home)
      copyUnlessSame(before, argument, home);
  }

  materializeResults(plain, rewriter);
  // A table's old rows may be another result, so its new ones come last.
  rewriter.setInsertionPoint(exit);
  for (auto [result, buffer] : inPlace)
    bufferization::MaterializeInDestinationOp::create(
        rewriter, exit->getLoc(), Type(), result->get(), buffer,
        /*restrict=*/false, /*writable=*/true);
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

/// CSE has given all ops of one shape the same destination. Bufferization would
/// compare each with all the others, and copy a filled one for each.
static void unshareDestinations(func::FuncOp function) {
  auto isBlank = [](Operation *op) {
    return isa_and_present<tensor::EmptyOp>(op) ||
           (isa_and_present<linalg::FillOp>(op) && op->getNumResults() == 1 &&
            op->getOperand(1).getDefiningOp<tensor::EmptyOp>());
  };
  auto unshare = [&](OpOperand &use) {
    Operation *blank = use.get().getDefiningOp();
    if (!isBlank(blank) || use.get().hasOneUse())
      return;
    OpBuilder builder(use.getOwner());
    IRMapping mapping;
    if (isa<linalg::FillOp>(blank))
      builder.clone(*blank->getOperand(1).getDefiningOp(), mapping);
    use.set(builder.clone(*blank, mapping)->getResult(0));
  };
  function.walk([&](DestinationStyleOpInterface op) {
    llvm::for_each(op.getDpsInitsMutable(), unshare);
  });
}

/// Bufferization would make a value that a branch gives twice in the buffer of
/// one result, and then give up, as the other result would write there too.
static void separateYields(scf::YieldOp yield) {
  if (!isa<scf::IfOp>(yield->getParentOp()))
    return;
  DenseSet<Value> given;
  OpBuilder builder(yield);
  for (OpOperand &operand : yield->getOpOperands()) {
    Value value = operand.get(), whole = value;
    while (isa_and_present<tensor::ExpandShapeOp, tensor::CollapseShapeOp,
                           tensor::ExtractSliceOp, tensor::CastOp>(
        whole.getDefiningOp()))
      whole = whole.getDefiningOp()->getOperand(0);
    if (isa<TensorType>(value.getType()) && !given.insert(whole).second)
      operand.set(linalg::CopyOp::create(
                      builder, yield.getLoc(), value,
                      createEmptyLike(builder, yield.getLoc(), value))
                      .getResult(0));
  }
}

static bool hasNoElements(Value value) {
  auto type = dyn_cast<RankedTensorType>(value.getType());
  return type && llvm::is_contained(type.getShape(), 0);
}

/// An empty part would become a view at the end of its buffer, which upstream
/// takes to be out of bounds.
static void dropEmptyParts(Operation *op, IRRewriter &rewriter) {
  rewriter.setInsertionPoint(op);
  if (isa<tensor::ConcatOp, tensor::PadOp, tensor::ExtractSliceOp>(op) &&
      hasNoElements(op->getResult(0))) {
    rewriter.replaceOp(
        op, createEmptyLike(rewriter, op->getLoc(), op->getResult(0)));
  } else if (isa<tensor::ConcatOp>(op)) {
    op->setOperands(
        llvm::filter_to_vector(op->getOperands(), std::not_fn(hasNoElements)));
  } else if (auto insert = dyn_cast<tensor::InsertSliceOp>(op);
             insert && hasNoElements(insert.getSource())) {
    rewriter.replaceOp(op, insert.getDest());
  } else if (auto pad = dyn_cast<tensor::PadOp>(op);
             pad && hasNoElements(pad.getSource())) {
    auto padding = tensor::GenerateOp::create(
        rewriter, pad.getLoc(), pad.getType(),
        createDynamicSizes(rewriter, pad.getLoc(), pad));
    padding.getBody().takeBody(pad.getRegion());
    rewriter.replaceOp(op, padding);
  }
}

namespace {
struct PrepareBufferizationPass
    : mlir::commfuse::impl::PrepareBufferizationBase<PrepareBufferizationPass> {
  void getDependentDialects(DialectRegistry &registry) const override {
    Base::getDependentDialects(registry);
    registry.insert<scf::SCFDialect>();
  }

  void runOnOperation() override {
    if (failed(verifyInlined(getOperation())))
      return signalPassFailure();
    for (auto function : getOperation().getOps<func::FuncOp>())
      if (!function.isExternal())
        prepare(function);
  }

  void prepare(func::FuncOp function) {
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
    function.walk(
        [&](arith::ConstantOp op) { replaceSplatByFill(op, rewriter); });
    function.walk([&](Operation *op) { dropEmptyParts(op, rewriter); });
    function.walk(separateYields);
    unshareDestinations(function);
    passInBuffers(function, rewriter);
  }
};
} // namespace
