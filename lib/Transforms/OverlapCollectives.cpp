//===- OverlapCollectives.cpp ---------------------------------------------===//

#include "FusionPolicy.h"
#include "Schedule.h"

#include "commfuse/Transforms/Decision.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_OVERLAPCOLLECTIVES
#include "commfuse/Transforms/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

/// Returns the starts that it makes.
static SmallVector<StartOp> apply(ArrayRef<Step> steps, Block &block,
                                  RewriterBase &rewriter) {
  llvm::MapVector<Operation *, StartOp> starts;
  Operation *end = block.getTerminator();
  for (const Step &step : steps) {
    if (step.kind == Step::Start)
      starts[step.op] = StartOp::wrap(rewriter, step.op);
    rewriter.moveOpBefore(step.kind == Step::Run ? step.op
                          : step.kind == Step::Start
                              ? starts[step.op]
                              : starts[step.op].getWait().getOperation(),
                          end);
  }
  return llvm::to_vector(llvm::make_second_range(starts));
}

static void report(ArrayRef<Step> steps, double serialUs, double overlappedUs) {
  for (const Step &step : steps)
    if (step.kind == Step::Wait)
      Decision{"overlap",
               "overlapped",
               llvm::formatv("{0:F1} us of other work runs meanwhile; the "
                             "times are those of the whole block",
                             step.meanwhileUs),
               {{"serial", serialUs}, {"overlapped", overlappedUs}}}
          .report(step.op);
}

namespace {
struct OverlapCollectivesPass
    : mlir::commfuse::impl::OverlapCollectivesBase<OverlapCollectivesPass> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<CostModel> model = loadCostModel(getOperation(), target);
    if (failed(model))
      return signalPassFailure();
    IRRewriter rewriter(&getContext());
    if (overlap == OverlapMode::Never) {
      SmallVector<StartOp> starts;
      getOperation().walk([&](StartOp start) { starts.push_back(start); });
      for (StartOp start : starts)
        start.unwrap(rewriter);
      return;
    }
    SmallVector<Block *> blocks;
    getOperation().walk([&](Block *block) {
      if (!isa<ModuleOp, StartOp>(block->getParentOp()) &&
          block->getOps<StartOp>().empty() &&
          llvm::any_of(llvm::make_pointer_range(*block), StartOp::takes))
        blocks.push_back(block);
    });
    for (Block *block : blocks)
      tryToOverlap(*block, *model, rewriter);
  }

  void tryToOverlap(Block &block, const CostModel &model,
                    RewriterBase &rewriter) {
    SmallVector<Step> steps = schedule(
        block, memory, [&](Operation *op) { return predictUs(op, model); });
    if (llvm::none_of(
            steps, [](const Step &step) { return step.kind == Step::Start; }))
      return;
    auto written =
        llvm::to_vector(llvm::make_pointer_range(block.without_terminator()));
    double serialUs = predictUs(block.getParentOp(), model);
    SmallVector<StartOp> starts = apply(steps, block, rewriter);
    double overlappedUs = predictUs(block.getParentOp(), model);
    if (overlap == OverlapMode::Always || overlappedUs < serialUs)
      return report(steps, serialUs, overlappedUs);

    for (StartOp start : starts)
      start.unwrap(rewriter);
    for (Operation *op : written)
      rewriter.moveOpBefore(op, block.getTerminator());
  }
};
} // namespace
