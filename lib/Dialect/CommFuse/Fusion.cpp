//===- Fusion.cpp - A GEMM and its collective, apart from any op ----------===//

#include "Verifiers.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::commfuse;

RankedTensorType Fusion::getChunkType() const {
  ProductAttr first = products.front();
  return RankedTensorType::get(
      {getRows() / getMembers(), gathers() ? first.getK() : first.getN()},
      gathers() ? first.getInputType() : first.getResultType());
}

ArrayAttr Fusion::getKey() const {
  Builder builder(products.front().getContext());
  SmallVector<Attribute> parts(products.begin(), products.end());
  if (groups)
    parts.push_back(groups);
  parts.push_back(
      builder.getDenseI64ArrayAttr({llvm::to_underlying(kind), returnsGathered,
                                    llvm::to_underlying(reduction), maxBatch}));
  return builder.getArrayAttr(parts);
}

ScheduleAttr FusionPlan::getLargest(MLIRContext *context) const {
  if (!schedules)
    return ScheduleAttr::get(context, tile ? ScheduleKind::Kernel
                                           : ScheduleKind::Sequence);
  const auto *found = llvm::find_if(
      schedules, [](ScheduleAttr each) { return each.getUpTo() == 0; });
  return found != schedules.end()
             ? *found
             : ScheduleAttr::get(context, ScheduleKind::Sequence);
}

bool FusionPlan::absorbsEpilogues() const {
  return tile &&
         getLargest(tile.getContext()).getKind() == ScheduleKind::Kernel;
}

FusionPlan mlir::commfuse::getFusionPlan(Operation *op) {
  return TypeSwitch<Operation *, FusionPlan>(op)
      .Case([](GemmOp gemm) { return FusionPlan{gemm.getTileAttr()}; })
      .Case<AllGatherGemmOp, GemmReduceScatterOp>([](auto fused) {
        return FusionPlan{fused.getTileAttr(), fused.getSchedulesAttr()};
      })
      .Default(FusionPlan());
}

Fusion GemmOp::getFusion() {
  return {.kind = GemmKind::Gemm,
          .products = {getProduct()},
          .maxBatch = getMaxBatchOf(getResult())};
}

Fusion AllGatherGemmOp::getFusion() {
  return {GemmKind::AllGatherGemm, getGroups(),
          getProducts(),           static_cast<bool>(getGathered()),
          Reduction::Sum,          getMaxBatchOf(getInput())};
}

Fusion GemmReduceScatterOp::getFusion() {
  return {
      GemmKind::GemmReduceScatter, getGroups(),    getProducts(),
      /*returnsGathered=*/false,   getReduction(), getMaxBatchOf(getResult())};
}

LogicalResult ScheduleAttr::verify(function_ref<InFlightDiagnostic()> emitError,
                                   ScheduleKind kind, int64_t chunks,
                                   int64_t margin, bool library, int64_t upTo) {
  // schedule_c1
  constexpr int64_t kMost = 64;
  if (kind != ScheduleKind::Pipeline && (chunks != 1 || margin != 0 || library))
    return emitError() << "only a pipeline has chunks, a margin or the library";
  if (chunks < 1 || chunks > kMost || margin < 0 || margin > kMost || upTo < 0)
    return emitError() << "a pipeline has 1 to " << kMost
                       << " chunks and a margin of 0 to " << kMost
                       << ", and no limit is negative";
  return success();
}

LogicalResult mlir::commfuse::verifySchedules(CollectiveOpInterface op) {
  auto [tile, schedules] = getFusionPlan(op);
  int64_t members = op.getGroups().getSize();
  for (ScheduleAttr schedule :
       schedules ? schedules.getValue() : ArrayRef<ScheduleAttr>()) {
    // schedules_c1
    if (schedule.getKind() == ScheduleKind::Kernel && !tile)
      return op.emitOpError("needs a tile for its kernel");
    // schedules_c2
    if (schedule.needsPeers() && members % schedule.getChunks() != 0)
      return op.emitOpError()
             << "cannot cut the shards of " << members << " members into "
             << schedule.getChunks() << " chunks";
  }
  return success();
}
