//===- Gemms.cpp - The alternatives of a plain or fused GEMM --------------===//

#include "Decompose.h"
#include "FusedSchedules.h"

using namespace mlir;
using namespace mlir::commfuse;

static void addPlainGemm(ScheduleBuilder &b, const Fusion &fusion,
                         TileAttr tile) {
  b.alternative(tile ? "kernel" : "library", [&] {
    Products products(b, fusion);
    if (tile)
      return products.multiplyInKernel(/*channel=*/Value(), tile);
    products.multiplyEach(products.getInput(), products.getAllRows());
  });
}

void mlir::commfuse::addAlternative(ScheduleBuilder &b, const Fusion &fusion,
                                    ScheduleAttr schedule, TileAttr tile) {
  auto create =
      fusion.gathers() ? FusedSchedules::forGather : FusedSchedules::forScatter;
  if (!b.forGpu) {
    b.alternative("shared memory",
                  [&] { create(b, fusion)->inSharedMemory(); });
    b.alternative("network", [&] { create(b, fusion)->overNetwork(); });
    return;
  }
  int64_t limit = schedule.getUpTo() / (fusion.getRows() / b.maxBatch);
  if (schedule.getUpTo() != 0 && limit == 0)
    return;
  auto addSteps = [&] {
    std::unique_ptr<FusedSchedules> schedules = create(b, fusion);
    schedules->setMargin(schedule.getMargin());
    switch (schedule.getKind()) {
    case ScheduleKind::Sequence:
      return schedules->sequence();
    case ScheduleKind::Kernel:
      return schedules->kernel(tile);
    case ScheduleKind::Pipeline:
      return schedule.getLibrary()
                 ? schedules->libraryPipeline(schedule.getChunks())
                 : schedules->peerPipeline(schedule.getChunks());
    }
  };
  b.alternative(schedule.getLibrary()
                    ? "library pipeline"
                    : stringifyScheduleKind(schedule.getKind()),
                addSteps, limit);
}

void mlir::commfuse::decompose(ScheduleBuilder &b, const Fusion &fusion,
                               FusionPlan plan) {
  if (fusion.kind == GemmKind::Gemm)
    return addPlainGemm(b, fusion, b.forGpu ? plan.tile : nullptr);
  if (!b.forGpu)
    return addAlternative(b, fusion, /*schedule=*/nullptr, /*tile=*/nullptr);

  SmallVector<ScheduleAttr> schedules;
  if (plan.schedules)
    llvm::append_range(schedules, plan.schedules);
  else if (plan.tile)
    schedules.push_back(b.getAttr<ScheduleAttr>(ScheduleKind::Kernel));
  auto isCovered = [&](bool overPeers) {
    return llvm::any_of(schedules, [&](ScheduleAttr schedule) {
      return schedule.needsPeers() == overPeers && schedule.getUpTo() == 0;
    });
  };
  if (!isCovered(/*overPeers=*/false))
    schedules.push_back(b.getAttr<ScheduleAttr>(ScheduleKind::Sequence));
  // Ranks that share a process have no NCCL.
  if (!isCovered(/*overPeers=*/true))
    schedules.push_back(b.getAttr<ScheduleAttr>(ScheduleKind::Pipeline));
  for (ScheduleAttr schedule : schedules)
    if (b.fitsChannel() || !schedule.needsPeers())
      addAlternative(b, fusion, schedule, plan.tile);
}
