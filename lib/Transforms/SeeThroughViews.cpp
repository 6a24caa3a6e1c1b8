//===- SeeThroughViews.cpp ------------------------------------------------===//

#include "commfuse/Dialect/CommFuse.h"
#include "commfuse/Transforms/Passes.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_SEETHROUGHVIEWS
#include "commfuse/Transforms/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static Value skipReshapes(Value value) {
  while (isa_and_present<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(
      value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  return value;
}

/// Whether the parts of `whole` along `dim` are equal runs of `matrix`'s rows.
static bool partsAreRows(Value whole, int64_t dim, Value matrix,
                         CollectiveOpInterface op) {
  int64_t rows = getLargestType(matrix).getDimSize(0);
  int64_t fewestRows = varies(matrix) ? rows / getMaxBatch(op) : rows;
  return hasContiguousParts(cast<ShapedType>(whole.getType()), dim) &&
         fewestRows % op.getGroups().getSize() == 0;
}

static RankedTensorType getRowsOfOneMember(RankedTensorType matrix,
                                           GroupsAttr groups) {
  return withDimSize(matrix, 0,
                     divideSize(matrix.getDimSize(0), groups.getSize()));
}

/// gemm(reshape(all_gather(x))) becomes gemm(all_gather(reshape(x))).
static LogicalResult gatherTheMatrix(GemmOp gemm, PatternRewriter &rewriter) {
  RankedTensorType matrix = gemm.getLhs().getType();
  auto gather = skipReshapes(gemm.getLhs()).getDefiningOp<AllGatherOp>();
  // A gathered matrix stays: two GEMMs could pull it back and forth for ever.
  if (!gather || gather.getType().getRank() == 2 ||
      !partsAreRows(gather, gather.getDim(), gemm.getLhs(), gather))
    return failure();

  Location loc = gather.getLoc();
  rewriter.setInsertionPoint(gather);
  Value shard =
      createReshape(rewriter, loc, gather.getInput(),
                    getRowsOfOneMember(matrix, gather.getGroups()).getShape());
  Value gathered =
      AllGatherOp::create(rewriter, loc, matrix, shard, 0, gather.getGroups());
  rewriter.modifyOpInPlace(gemm, [&] { gemm.getLhsMutable().set(gathered); });
  rewriter.replaceOp(gather, createReshape(rewriter, loc, gathered,
                                           gather.getType().getShape()));
  return success();
}

/// reduce_scatter(reshape(gemm)) becomes reshape(reduce_scatter(gemm)).
static LogicalResult scatterTheMatrix(ReduceScatterOp scatter,
                                      PatternRewriter &rewriter) {
  auto gemm = skipReshapes(scatter.getInput()).getDefiningOp<GemmOp>();
  GroupsAttr groups = scatter.getGroups();
  if (!gemm || gemm.getResult() == scatter.getInput() ||
      !partsAreRows(scatter.getInput(), scatter.getDim(), gemm, scatter))
    return failure();

  Location loc = scatter.getLoc();
  Value rows = ReduceScatterOp::create(
      rewriter, loc, getRowsOfOneMember(gemm.getType(), groups),
      scatter.getReduction(), gemm, 0, groups);
  rewriter.replaceOp(scatter, createReshape(rewriter, loc, rows,
                                            scatter.getType().getShape()));
  return success();
}

/// Whether a linalg op should work on the product that `operand` expands, where
/// the GEMM may absorb it.
static bool expandsProduct(OpOperand *operand) {
  auto expansion = operand->get().getDefiningOp<tensor::ExpandShapeOp>();
  return expansion && expansion.getSrc().getDefiningOp<GemmOp>();
}

namespace {
struct SeeThroughViewsPass
    : mlir::commfuse::impl::SeeThroughViewsBase<SeeThroughViewsPass> {
  void runOnOperation() override {
    if (failed(verifyBounds(getOperation())))
      return signalPassFailure();
    MLIRContext *context = &getContext();
    RewritePatternSet patterns(context);
    patterns.add(gatherTheMatrix);
    patterns.add(scatterTheMatrix);
    linalg::populateFoldReshapeOpsByCollapsingPatterns(patterns,
                                                       expandsProduct);
    GemmOp::getCanonicalizationPatterns(patterns, context);
    if (failed(applyPatternsGreedily(getOperation(), std::move(patterns))))
      signalPassFailure();
  }
};
} // namespace
