//===- ChooseCollectives.cpp ----------------------------------------------===//

#include "FusionPolicy.h"

#include "commfuse/Transforms/Decision.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CHOOSECOLLECTIVES
#include "commfuse/Transforms/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static void reportOnlyChoice(Operation *op, const CostModel &model,
                             const std::string &choice, std::string reason) {
  Decision{op->getName().stripDialect().str(),
           choice,
           std::move(reason),
           {{choice, predictUs(op, model)}}}
      .report(op);
}

namespace {
struct ChooseCollectivesPass
    : mlir::commfuse::impl::ChooseCollectivesBase<ChooseCollectivesPass> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<CostModel> model = loadCostModel(getOperation(), target);
    if (failed(model))
      return signalPassFailure();

    WalkResult walk = getOperation().walk([&](AllReduceOp op) -> WalkResult {
      if (allReduce != AllReduceMode::Auto &&
          allReduce != AllReduceMode::Library)
        return emitError(op.getLoc())
               << "only the 'library' all-reduce algorithm is available";
      reportOnlyChoice(op, *model, "library", "it is the only algorithm");
      return success();
    });
    if (walk.wasInterrupted())
      return signalPassFailure();
    getOperation().walk([&](AllToAllOp op) {
      reportOnlyChoice(op, *model, "unfused",
                       "each all-to-all is a library call of its own");
    });
    markAllAnalysesPreserved();
  }
};
} // namespace
