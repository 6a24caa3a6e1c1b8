//===- ExpandSwitches.cpp -------------------------------------------------===//

#include "commfuse/Conversion/Passes.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_EXPANDSWITCHES
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static void expandSwitch(LaunchOp launch) {
  AlgorithmsAttr all = launch.getAlgorithmsAttr();
  if (!all || all.getChoices().size() == 1 || launch.getNumResults() != 0)
    return;
  int64_t largest = getSizeInBytes(launch.getChunkType());
  ImplicitLocOpBuilder builder(launch.getLoc(), launch);
  for (auto [algorithm, limit] : llvm::zip(all.getChoices(), all.getLimits())) {
    if (!launch.getVaries() || limit >= largest)
      break;
    Value bytes = ExtentOp::create(builder, largest);
    Value most = arith::ConstantIndexOp::create(builder, limit);
    Value fits =
        arith::CmpIOp::create(builder, arith::CmpIPredicate::ule, bytes, most);
    auto choice = scf::IfOp::create(builder, fits, /*withElseRegion=*/true);
    builder.setInsertionPoint(choice.thenYield());
    cast<LaunchOp>(builder.clone(*launch))
        .setAlgorithmsAttr(builder.getAttr<AlgorithmsAttr>(algorithm, limit));
    launch->moveBefore(choice.elseYield());
    builder.setInsertionPoint(launch);
  }
  launch.setAlgorithmsAttr(
      AlgorithmsAttr::get(launch.getContext(), all.select(largest)));
}

namespace {
struct ExpandSwitchesPass
    : mlir::commfuse::impl::ExpandSwitchesBase<ExpandSwitchesPass> {
  void runOnOperation() override { getOperation()->walk(expandSwitch); }
};
} // namespace
