//===- ScheduleSearch.h - The fastest schedules of a fused op ---*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_FUSE_SCHEDULESEARCH_H
#define COMMFUSE_LIB_TRANSFORMS_FUSE_SCHEDULESEARCH_H

#include "commfuse/CostModel/CostModel.h"
#include "commfuse/Transforms/Passes.h"

namespace mlir::commfuse {

class ScheduleSearch {
public:
  /// What the source and the user's options leave open.
  struct Freedom {
    GemmMode gemm = GemmMode::Auto;
    FusionPlan written;
    /// Whether some batches may take the library's sequence.
    bool allowsSequence = false;
    /// Of the elementwise ops that only a kernel absorbs.
    double epiloguesUs = 0;
  };

  /// The fusion has two or more members, and no empty product.
  ScheduleSearch(const CostModel &model, const Fusion &fusion, Freedom freedom);

  /// Of the best candidate at the largest batch, with the epilogues that it
  /// leaves.
  double getUs() const { return timeAt(best, fusion.maxBatch); }
  ScheduleKind getKind() const {
    return best ? best.getKind() : ScheduleKind::Pipeline;
  }

  /// With a switch by size, and schedules for a machine without peer memory.
  FusionPlan makePlan() const;
  /// Clauses for a decision's reason.
  std::string describe(FusionPlan plan) const;

private:
  bool suitsTarget(ScheduleAttr schedule) const;
  void addKernel();
  SmallVector<ScheduleAttr> listPipelines(bool overLibrary) const;
  double timeAt(ScheduleAttr schedule, int64_t batch) const;
  ScheduleAttr chooseAt(ArrayRef<ScheduleAttr> among, int64_t batch) const;
  void appendSwitch(ArrayRef<ScheduleAttr> among,
                    SmallVector<ScheduleAttr> &schedules) const;

  const CostModel &model;
  const Fusion &fusion;
  Freedom freedom;
  MLIRContext *context;
  /// Why these are missing, if they are.
  std::string withoutPeers, withoutKernel;
  bool keepsWritten = false;
  TileAttr tile;
  /// These two are empty on CPUs, which have one schedule for each transport.
  SmallVector<ScheduleAttr> candidates;
  ScheduleAttr best;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_FUSE_SCHEDULESEARCH_H
