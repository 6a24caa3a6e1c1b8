//===- FuseGemmReduceScatter.cpp ------------------------------------------===//

#include "FusionPolicy.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_FUSEGEMMREDUCESCATTER
#include "commfuse/Transforms/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

/// Empty if `scatter` can be fused with a GEMM.
static std::string explainNoGemm(ReduceScatterOp scatter) {
  Operation *producer = scatter.getInput().getDefiningOp();
  if (!producer)
    return "no GEMM makes the scattered value; it is an argument";
  if (isa<AllGatherGemmOp>(producer))
    return "the GEMM is already fused with its all-gather";
  if (!isa<GemmOp>(producer))
    return "no GEMM makes the scattered value; it comes from " +
           describeOp(producer);
  if (scatter.getDim() != 0)
    return "it scatters the GEMM's columns, not its rows";
  if (producer->getBlock() != scatter->getBlock())
    return "the scatter is inside a loop or branch that the GEMM is outside";
  for (Operation *user : producer->getUsers())
    if (user != scatter)
      return "the whole product is also needed, by " + describeOp(user);
  return "";
}

static void tryToFuse(ReduceScatterOp scatter, const FusionPolicy &policy,
                      RewriterBase &rewriter) {
  constexpr LaunchKind kKind = LaunchKind::GemmReduceScatter;
  if (std::string reason = explainNoGemm(scatter); !reason.empty())
    return policy.decline(scatter, kKind, std::move(reason));
  auto gemm = scatter.getInput().getDefiningOp<GemmOp>();
  std::optional<TileAttr> tile = policy.decide(
      scatter, Fusion{kKind, scatter.getGroups(), {gemm.getProduct()}});
  if (!tile)
    return;
  rewriter.setInsertionPoint(scatter);
  rewriter.replaceOpWithNewOp<GemmReduceScatterOp>(
      scatter, scatter.getType(), scatter.getReduction(), gemm.getLhs(),
      gemm.getWeight(), gemm.getTransposed(), gemm.getBias(),
      scatter.getGroups(), *tile);
  rewriter.eraseOp(gemm);
}

namespace {
struct FuseGemmReduceScatterPass
    : mlir::commfuse::impl::FuseGemmReduceScatterBase<
          FuseGemmReduceScatterPass> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<CostModel> model = loadCostModel(getOperation(), target);
    if (failed(model))
      return signalPassFailure();
    FusionPolicy policy(std::move(*model), fuse, overlaps);
    IRRewriter rewriter(&getContext());

    // The walk does not revisit the ops that are put before the current one.
    getOperation().walk([&](Operation *op) {
      if (auto scatter = dyn_cast<ReduceScatterOp>(op))
        tryToFuse(scatter, policy, rewriter);
      else if (auto fused = dyn_cast<GemmReduceScatterOp>(op))
        policy.review(fused, rewriter);
    });
  }
};
} // namespace
