//===- CommFuseToLaunches.cpp ---------------------------------------------===//

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CONVERTCOMMFUSETOLAUNCHES
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

/// Views `tensor` as `first` x `second` x `rest`, and swaps the first two.
static Value swapLeadingDims(OpBuilder &builder, Location loc, Value tensor,
                             int64_t first, int64_t second, int64_t rest) {
  RankedTensorType largest = getLargestType(tensor);
  Value view = createReshape(builder, loc, tensor, {first, second, rest});
  Value init = createEmpty(builder, loc, largest.clone({second, first, rest}),
                           largest.getNumElements());
  return linalg::TransposeOp::create(builder, loc, view, init, {1, 0, 2})
      ->getResult(0);
}

namespace {
/// A tensor as `outer` runs, each of `members` parts of `inner` elements.
struct Parts {
  Parts(RankedTensorType type, int64_t dim, CollectiveOpInterface op)
      : outer(countElements(type.getShape().take_front(dim))),
        members(op.getGroups().getSize()),
        inner(divideSize(countElements(type.getShape().drop_front(dim)),
                         members)) {}

  int64_t outer, members, inner;
};
} // namespace

/// Puts the members' parts along `dim` one after another.
static Value separateParts(OpBuilder &builder, CollectiveOpInterface op,
                           TypedValue<RankedTensorType> tensor, int64_t dim) {
  if (hasContiguousParts(tensor.getType(), dim))
    return tensor;
  auto [outer, members, inner] = Parts(tensor.getType(), dim, op);
  return swapLeadingDims(builder, op.getLoc(), tensor, outer, members, inner);
}

static RankedTensorType getChunkType(CollectiveOpInterface op) {
  bool sendsResult = isa<ReduceScatterOp, GemmReduceScatterOp>(op);
  RankedTensorType type =
      getLargestType(sendsResult ? op->getResult(0) : op->getOperand(0));
  int64_t parts = isa<AllToAllOp>(op) ? op.getGroups().getSize() : 1;
  return RankedTensorType::get({type.getNumElements() / parts},
                               type.getElementType());
}

static LaunchOp createLaunch(OpBuilder &builder, Operation *op, LaunchKind kind,
                             ValueRange inputs) {
  SmallVector<Value> inits;
  for (Value result : op->getResults())
    inits.push_back(createEmptyLike(builder, op->getLoc(), result));
  auto launch = LaunchOp::create(builder, op->getLoc(), kind, inputs, inits);
  if (auto collective = dyn_cast<CollectiveOpInterface>(op)) {
    launch.setGroupsAttr(collective.getGroups());
    launch.setChunk(getChunkType(collective));
  }
  return launch;
}

/// Replaces `op` by the chunks that `launch` receives, joined along `dim`.
static LogicalResult replaceByJoinedParts(PatternRewriter &rewriter,
                                          CollectiveOpInterface op,
                                          LaunchOp launch, int64_t dim) {
  Value joined = launch.getResult(0);
  auto type = cast<RankedTensorType>(joined.getType());
  if (auto [outer, members, inner] = Parts(type, dim, op); outer != 1)
    joined =
        swapLeadingDims(rewriter, op.getLoc(), joined, members, outer, inner);
  rewriter.replaceOp(
      op, createReshape(rewriter, op.getLoc(), joined, type.getShape()));
  return success();
}

static LogicalResult lowerAllGather(AllGatherOp op, PatternRewriter &rewriter) {
  LaunchOp launch =
      createLaunch(rewriter, op, LaunchKind::AllGather, op.getInput());
  return replaceByJoinedParts(rewriter, op, launch, op.getDim());
}

static LogicalResult lowerAllToAll(AllToAllOp op, PatternRewriter &rewriter) {
  Value parts = separateParts(rewriter, op, op.getInput(), op.getSplitDim());
  LaunchOp launch = createLaunch(rewriter, op, LaunchKind::AllToAll, parts);
  return replaceByJoinedParts(rewriter, op, launch, op.getConcatDim());
}

static LogicalResult lowerReduceScatter(ReduceScatterOp op,
                                        PatternRewriter &rewriter) {
  Value parts = separateParts(rewriter, op, op.getInput(), op.getDim());
  LaunchOp launch =
      createLaunch(rewriter, op, LaunchKind::ReduceScatter, parts);
  launch.setReduction(op.getReduction());
  rewriter.replaceOp(op, launch);
  return success();
}

static LogicalResult lowerAllReduce(AllReduceOp op, PatternRewriter &rewriter) {
  LaunchOp launch =
      createLaunch(rewriter, op, LaunchKind::AllReduce, op.getInput());
  launch.setReduction(op.getReduction());
  rewriter.replaceOp(op, launch);
  return success();
}

template <typename OpTy>
static LaunchOp
replaceProducts(PatternRewriter &rewriter, OpTy op, LaunchKind kind, Value lhs,
                ArrayRef<Weight> weights, ArrayRef<ProductAttr> products) {
  SmallVector<Value> inputs = {lhs};
  for (const Weight &weight : weights) {
    inputs.push_back(weight.matrix);
    if (weight.bias)
      inputs.push_back(weight.bias);
  }
  LaunchOp launch = createLaunch(rewriter, op, kind, inputs);
  launch.setProductsAttr(
      rewriter.getArrayAttr(llvm::to_vector_of<Attribute>(products)));
  launch.setTileAttr(op.getTileAttr());
  rewriter.replaceOp(op, launch);
  return launch;
}

/// The runtime takes no empty operands, and a sum of no terms is the bias.
static Value createEmptyProduct(OpBuilder &builder, GemmOp op) {
  Value init = createEmptyLike(builder, op.getLoc(), op);
  if (!op.getBias()) {
    Value zero = arith::ConstantOp::create(
        builder, op.getLoc(),
        builder.getZeroAttr(op.getType().getElementType()));
    return linalg::FillOp::create(builder, op.getLoc(), zero, init)
        .getResult(0);
  }
  return linalg::BroadcastOp::create(builder, op.getLoc(), op.getBias(), init,
                                     ArrayRef<int64_t>{0})
      ->getResult(0);
}

static LogicalResult lowerGemm(GemmOp op, PatternRewriter &rewriter) {
  if (op.getProduct().isEmpty())
    rewriter.replaceOp(op, createEmptyProduct(rewriter, op));
  else
    replaceProducts(rewriter, op, LaunchKind::Gemm, op.getLhs(),
                    op.getWeightInfo(), op.getProduct());
  return success();
}

static LogicalResult lowerAllGatherGemm(AllGatherGemmOp op,
                                        PatternRewriter &rewriter) {
  replaceProducts(rewriter, op, LaunchKind::AllGatherGemm, op.getInput(),
                  op.getWeightInfos(), op.getProducts());
  return success();
}

static LogicalResult lowerGemmReduceScatter(GemmReduceScatterOp op,
                                            PatternRewriter &rewriter) {
  Reduction reduction = op.getReduction();
  replaceProducts(rewriter, op, LaunchKind::GemmReduceScatter, op.getLhs(),
                  op.getWeightInfo(), op.getProduct())
      .setReduction(reduction);
  return success();
}

/// Canonicalization goes first, as it removes what would have no peer or no
/// bytes.
template <typename OpTy>
static void addLowering(RewritePatternSet &patterns,
                        LogicalResult (*lower)(OpTy, PatternRewriter &)) {
  patterns.add(&OpTy::canonicalize, /*benefit=*/2);
  patterns.add(lower);
}

namespace {
struct ConvertCommFuseToLaunchesPass
    : mlir::commfuse::impl::ConvertCommFuseToLaunchesBase<
          ConvertCommFuseToLaunchesPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add(lowerGemm);
    addLowering(patterns, lowerAllGather);
    addLowering(patterns, lowerAllToAll);
    addLowering(patterns, lowerReduceScatter);
    addLowering(patterns, lowerAllReduce);
    addLowering(patterns, lowerAllGatherGemm);
    addLowering(patterns, lowerGemmReduceScatter);
    if (failed(verifyBounds(getOperation())) ||
        failed(applyPatternsGreedily(getOperation(), std::move(patterns))))
      signalPassFailure();
  }
};
} // namespace
