//===- WidenSums.cpp ------------------------------------------------------===//

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Math/IR/Math.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_WIDENSUMS
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

/// A running sum of n terms errs by up to n roundings. These keep that to a few
/// units in the last place of f32 as a rule, and far below one of 16 bits.
static constexpr int64_t kMostTermsForF32 = 256, kMostTermsFor16Bits = 4096;

static bool isHalf(Type type) { return isa<BFloat16Type, Float16Type>(type); }

static Value castScalar(OpBuilder &builder, Value value, Type type) {
  return convertScalarToDtype(builder, value.getLoc(), value, type,
                              /*isUnsignedCast=*/false);
}

static Value castTensor(ImplicitLocOpBuilder &builder, Value tensor,
                        Type element) {
  Value init =
      createEmpty(builder, builder.getLoc(),
                  cast<RankedTensorType>(tensor.getType()).clone(element),
                  getLargestType(tensor).getNumElements());
  if (auto fill = tensor.getDefiningOp<linalg::FillOp>();
      fill && fill.value().getType() == getElementTypeOrSelf(tensor))
    return linalg::FillOp::create(
               builder, castScalar(builder, fill.value(), element), init)
        .getResult(0);
  return linalg::CopyOp::create(builder, tensor, init).getResult(0);
}

static void expandSoftmax(linalg::SoftmaxOp op, RewriterBase &rewriter) {
  if (!op.hasPureTensorSemantics())
    return;
  rewriter.setInsertionPoint(op);
  ImplicitLocOpBuilder builder(op.getLoc(), rewriter);
  Type element = getElementTypeOrSelf(op.getInput());
  if (!isa<FloatType>(element))
    return;
  if (!isHalf(element))
    return rewriter.replaceOp(op, *op.decomposeOperation(builder));
  Value input = castTensor(builder, op.getInput(), builder.getF32Type());
  auto wide = linalg::SoftmaxOp::create(
      builder, input.getType(), input,
      createEmptyLike(builder, op.getLoc(), input), op.getDimension());
  rewriter.replaceOp(op, castTensor(builder, wide->getResult(0),
                                    getElementTypeOrSelf(op.getOutput())));
  expandSoftmax(wide, rewriter);
}

/// How many terms each result has, at the largest batch.
static double countTerms(linalg::LinalgOp op) {
  SmallVector<int64_t> sizes;
  for (Value operand : op->getOperands())
    if (isa<ShapedType>(operand.getType()))
      llvm::append_range(sizes, getLargestType(operand).getShape());
  SmallVector<int64_t> trips = op.getShapesToLoopsMap().compose(sizes);
  SmallVector<unsigned> reductions;
  op.getReductionDims(reductions);
  double terms = 1;
  for (unsigned loop : reductions)
    terms *= trips[loop];
  return terms;
}

static bool roundsAtEachStep(Operation *op) {
  return isa<arith::AddFOp, arith::SubFOp, arith::MulFOp, math::FmaOp>(op);
}

/// The ops of the body that its accumulator `argument` flows through. None
/// unless they round, and could all work in a wider type.
static SetVector<Operation *> findAccumulation(BlockArgument argument) {
  Block *body = argument.getOwner();
  SetVector<Operation *> chain;
  auto follow = [&](Value value) {
    for (Operation *user : value.getUsers())
      if (user != body->getTerminator())
        chain.insert(user);
  };
  follow(argument);
  for (size_t next = 0; next < chain.size();) {
    Operation *op = chain[next++];
    if (op->getBlock() != body ||
        !(roundsAtEachStep(op) ||
          isa<arith::ExtFOp, arith::TruncFOp, arith::SelectOp, arith::CmpFOp,
              arith::NegFOp, arith::DivFOp, arith::MaximumFOp,
              arith::MinimumFOp>(op)))
      return {};
    follow(op->getResult(0));
  }
  return llvm::any_of(chain, roundsAtEachStep) ? chain
                                               : SetVector<Operation *>();
}

/// Makes the ops of `chain` and the accumulator `index` of `op` work in `wide`.
static void widenBody(linalg::GenericOp op, unsigned index,
                      SetVector<Operation *> chain, FloatType wide) {
  auto isNarrow = [&](Value value) {
    auto type = dyn_cast<FloatType>(value.getType());
    return type && type.getWidth() < wide.getWidth();
  };
  auto widenOperand = [&](OpOperand &operand, Type type) {
    OpBuilder builder(operand.getOwner());
    operand.set(castScalar(builder, operand.get(), type));
  };
  // Products of 16-bit factors are exact in f32, and may exceed f16.
  for (Operation *step : llvm::to_vector(chain))
    for (Value term : step->getOperands())
      if (auto product = term.getDefiningOp<arith::MulFOp>();
          product && isHalf(term.getType()) && term.hasOneUse() &&
          product->getBlock() == op.getBlock() && !chain.contains(product)) {
        Type f32 = Builder(op).getF32Type();
        for (OpOperand &factor : product->getOpOperands())
          widenOperand(factor, f32);
        term.setType(f32);
      }

  Operation *yield = op.getBlock()->getTerminator();
  op.getRegionOutputArgs()[index].setType(wide);
  for (Operation &step : llvm::make_early_inc_range(*op.getBlock())) {
    if (!chain.contains(&step))
      continue;
    Value result = step.getResult(0);
    if (isa<arith::ExtFOp, arith::TruncFOp>(step)) {
      OpBuilder builder(&step);
      result.replaceAllUsesWith(
          castScalar(builder, step.getOperand(0),
                     isNarrow(result) ? wide : result.getType()));
      chain.remove(&step);
      step.erase();
      continue;
    }
    for (OpOperand &operand : step.getOpOperands())
      if (isNarrow(operand.get()))
        widenOperand(operand, wide);
    if (isNarrow(result))
      result.setType(wide);
  }
  for (auto [operand, accumulator] :
       llvm::zip_equal(yield->getOpOperands(), op.getRegionOutputArgs()))
    if (operand.get().getType() != accumulator.getType())
      widenOperand(operand, accumulator.getType());
}

static void widenSums(linalg::LinalgOp op, RewriterBase &rewriter) {
  if (op.getNumReductionLoops() == 0 || !op.hasPureTensorSemantics())
    return;
  double terms = countTerms(op);
  for (unsigned index : llvm::seq(op.getNumDpsInits())) {
    BlockArgument accumulator = op.getRegionOutputArgs()[index];
    Type narrow = accumulator.getType();
    if (!(isHalf(narrow) || (narrow.isF32() && terms > kMostTermsForF32)) ||
        findAccumulation(accumulator).empty())
      continue;
    FloatType wide = narrow.isF32() || terms > kMostTermsFor16Bits
                         ? rewriter.getF64Type()
                         : rewriter.getF32Type();
    rewriter.setInsertionPoint(op);
    ImplicitLocOpBuilder builder(op.getLoc(), rewriter);
    SmallVector<Value> inits = op.getDpsInits();
    inits[index] = castTensor(builder, inits[index], wide);
    auto generic = linalg::GenericOp::create(
        builder, TypeRange(ValueRange(inits)), op.getDpsInputs(), inits,
        op.getIndexingMapsArray(), op.getIteratorTypesArray());
    generic.getRegion().takeBody(op->getRegion(0));
    widenBody(generic, index, findAccumulation(accumulator), wide);
    SmallVector<Value> results = generic.getResults();
    results[index] = castTensor(builder, results[index], narrow);
    rewriter.replaceOp(op, results);
    op = generic;
  }
}

namespace {
struct WidenSumsPass : mlir::commfuse::impl::WidenSumsBase<WidenSumsPass> {
  void runOnOperation() override {
    if (failed(verifyBounds(getOperation())))
      return signalPassFailure();
    IRRewriter rewriter(&getContext());
    getOperation()->walk(
        [&](linalg::SoftmaxOp op) { expandSoftmax(op, rewriter); });
    SmallVector<linalg::LinalgOp> ops;
    getOperation()->walk([&](linalg::LinalgOp op) { ops.push_back(op); });
    for (linalg::LinalgOp op : ops)
      widenSums(op, rewriter);
  }
};
} // namespace
