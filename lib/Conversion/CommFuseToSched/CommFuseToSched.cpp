//===- CommFuseToLaunches.cpp ---------------------------------------------===//

#include "Launches.h"

#include "commfuse/Conversion/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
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

LaunchOp mlir::commfuse::createLaunch(OpBuilder &builder, Operation *op,
                                      LaunchKind kind, ValueRange inputs) {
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

/// Null if the members' parts of `tensor` along `dim` lie one after another.
static RunAttr describeRuns(Value tensor, int64_t dim,
                            CollectiveOpInterface op) {
  Parts parts(cast<RankedTensorType>(tensor.getType()), dim, op);
  if (parts.outer == 1)
    return nullptr;
  return RunAttr::get(op.getContext(),
                      Parts(getLargestType(tensor), dim, op).inner,
                      ShapedType::isDynamic(parts.inner));
}

namespace {
/// `split` and `concat` are absent where the op does not do so.
struct Exchange {
  LaunchKind kind;
  std::optional<int64_t> split, concat;
  std::optional<Reduction> reduction;
};

Exchange describe(AllGatherOp op) {
  return {LaunchKind::AllGather, {}, op.getDim()};
}
Exchange describe(AllToAllOp op) {
  return {LaunchKind::AllToAll, op.getSplitDim(), op.getConcatDim()};
}
Exchange describe(ReduceScatterOp op) {
  return {LaunchKind::ReduceScatter, op.getDim(), {}, op.getReduction()};
}

template <typename OpTy>
struct LowerExchange : OpRewritePattern<OpTy> {
  LowerExchange(MLIRContext *context, bool forGpu)
      : OpRewritePattern<OpTy>(context), forGpu(forGpu) {}

  LogicalResult matchAndRewrite(OpTy op,
                                PatternRewriter &rewriter) const override {
    auto [kind, split, concat, reduction] = describe(op);
    bool usesKernel = forGpu && op.getPeer() &&
                      op.getGroups().getSize() <= abi::kMaxChannelMembers;
    bool takesRuns = usesKernel || !forGpu;
    Value input = op.getInput();
    if (split && !takesRuns)
      input = separateParts(rewriter, op, op.getInput(), *split);
    LaunchOp launch = createLaunch(rewriter, op, kind, input);
    launch.setReduction(reduction);
    launch.setPeer(usesKernel);
    if (concat && !takesRuns)
      return replaceByJoinedParts(rewriter, op, launch, *concat);
    if (split && takesRuns)
      launch.setInputRunAttr(describeRuns(input, *split, op));
    if (concat)
      launch.setResultRunAttr(describeRuns(op, *concat, op));
    rewriter.replaceOp(op, launch);
    return success();
  }

  bool forGpu;
};
} // namespace

template <typename OpTy>
static LaunchOp replaceProducts(PatternRewriter &rewriter, OpTy op,
                                LaunchKind kind, ValueRange inputs,
                                ArrayRef<ProductAttr> products) {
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
    replaceProducts(rewriter, op, LaunchKind::Gemm, op.getOperands(),
                    op.getProduct());
  return success();
}

static LogicalResult lowerAllGatherGemm(AllGatherGemmOp op,
                                        PatternRewriter &rewriter) {
  SmallVector<Value> inputs = {op.getInput()};
  for (const Weight &weight : op.getWeightInfos()) {
    inputs.push_back(weight.matrix);
    if (weight.bias)
      inputs.push_back(weight.bias);
  }
  replaceProducts(rewriter, op, LaunchKind::AllGatherGemm, inputs,
                  op.getProducts());
  return success();
}

static LogicalResult lowerGemmReduceScatter(GemmReduceScatterOp op,
                                            PatternRewriter &rewriter) {
  Reduction reduction = op.getReduction();
  replaceProducts(rewriter, op, LaunchKind::GemmReduceScatter, op.getOperands(),
                  op.getProducts())
      .setReduction(reduction);
  return success();
}

/// What precedes the launch in the body runs at the start, and the rest after
/// the wait.
static void lowerStart(StartOp start, int64_t token) {
  IRRewriter rewriter(start.getWait());
  auto launches = start.getOps<LaunchOp>();
  auto found = llvm::find_if(
      launches, [](LaunchOp launch) { return launch.getGroups().has_value(); });
  if (found == launches.end())
    return start.unwrap(rewriter);
  LaunchOp launch = *found;
  auto wait = LaunchOp::create(rewriter, launch.getLoc(), LaunchKind::Wait,
                               launch.getInputs(), launch.getResults());
  launch.setToken(token);
  wait.setToken(token);
  for (auto [early, late] :
       llvm::zip_equal(launch.getResults(), wait.getResults()))
    rewriter.replaceAllUsesExcept(early, late, wait);
  while (!isa<YieldOp>(launch->getNextNode()))
    rewriter.moveOpBefore(launch->getNextNode(), start.getWait());
  start.unwrap(rewriter);
}

namespace {
struct ConvertCommFuseToLaunchesPass
    : mlir::commfuse::impl::ConvertCommFuseToLaunchesBase<
          ConvertCommFuseToLaunchesPass> {
  using Base::Base;

  void runOnOperation() override {
    MLIRContext *context = &getContext();
    RewritePatternSet patterns(context);
    // These go first, as they remove what would have no peer or no bytes.
    for (RegisteredOperationName name :
         context->getRegisteredOperationsByDialect("commfuse"))
      if (name.hasInterface<CollectiveOpInterface>())
        name.getCanonicalizationPatterns(patterns, context);
    if (failed(verifyBounds(getOperation())) ||
        failed(applyPatternsGreedily(getOperation(), std::move(patterns))))
      return signalPassFailure();

    RewritePatternSet lowerings(context);
    lowerings.add(lowerGemm)
        .add(lowerAllGatherGemm)
        .add(lowerGemmReduceScatter);
    lowerings.add<LowerExchange<AllGatherOp>, LowerExchange<AllToAllOp>,
                  LowerExchange<ReduceScatterOp>>(context, gpu);
    populateAllReduceLowering(lowerings, gpu);
    // A norm that is taken apart may leave one.
    lowerings.add(&AllReduceOp::canonicalize, /*benefit=*/2);
    if (failed(applyPatternsGreedily(getOperation(), std::move(lowerings))))
      return signalPassFailure();

    int64_t tokens = lowerTableOps(getOperation(), gpu);
    SmallVector<StartOp> starts;
    getOperation()->walk([&](StartOp start) { starts.push_back(start); });
    for (StartOp start : starts)
      lowerStart(start, tokens++);
  }
};
} // namespace
