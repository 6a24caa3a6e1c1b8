//===- FusionPolicy.h - Whether to fuse, and with which tile ----*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_FUSE_FUSIONPOLICY_H
#define COMMFUSE_LIB_TRANSFORMS_FUSE_FUSIONPOLICY_H

#include "commfuse/CostModel/IndependentWork.h"
#include "commfuse/Transforms/Decision.h"
#include "commfuse/Transforms/Passes.h"

namespace mlir::commfuse {

/// Reports a bad target, or a size under `op` that has no bound, as an error.
FailureOr<CostModel> loadCostModel(Operation *op, StringRef target);

/// Why the target has no generated kernel for the op with the tile `written`
/// or, if that is null, with any. Empty if it has.
std::string explainMissingKernel(const CostModel &model, const Fusion &fusion,
                                 TileAttr written);

/// The fastest that the profile has measured for these sizes, or null.
TileAttr findTunedTile(const TargetProfile &profile, GemmKind kind,
                       ArrayRef<ProductAttr> products);

/// `written` if it is not null. Otherwise the tiles that the profile has
/// measured for the op or, without those, all of them. The fastest comes first.
SmallVector<TileAttr> rankTiles(const CostModel &model, const Fusion &fusion,
                                TileAttr written,
                                function_ref<double(TileAttr)> timeOf);

/// Such as "linalg.add at mlp.mlir:12:9".
std::string describeOp(Operation *op);

/// Whether to take the fused alternative, called `what`. Unless the decision is
/// measured, that must save the share `margin`. Adds why to its reason.
bool settleFusion(FuseMode mode, bool isWritten, double fusedUs,
                  double unfusedUs, double margin, StringRef what,
                  Decision &decision);

/// Each call reports one decision about `op`.
class FusionPolicy {
public:
  /// If other work `overlaps` collectives, fusion must beat that too.
  FusionPolicy(CostModel model, FuseMode mode, bool overlaps, GemmMode gemm,
               bool tunes = false)
      : model(std::move(model)), mode(mode), overlaps(overlaps), gemm(gemm),
        tunes(tunes), work(this->model) {}
  FusionPolicy(const FusionPolicy &) = delete;

  /// Returns the fused op's plan, which is empty on CPUs, or nothing to
  /// decline.
  std::optional<FusionPlan> decide(Operation *op, const Fusion &fusion,
                                   bool isWritten = false) const;

  /// What fusing saves beyond the model's margin, which may be negative, or
  /// nothing if the target cannot fuse. Reports nothing.
  std::optional<double> findGainUs(const Fusion &fusion) const;

  /// The part of the library's time for `collective` that other work hides.
  double findHiddenUs(Operation *collective) const;

  const CostModel &getModel() const { return model; }
  FuseMode getMode() const { return mode; }

  /// For a collective that has no GEMM to fuse with.
  void decline(Operation *op, GemmKind kind, std::string reason) const;

  /// Keeps or takes apart an op that came fused.
  template <typename FusedOp>
  void review(FusedOp op, RewriterBase &rewriter) const {
    std::optional<FusionPlan> plan =
        decide(op, op.getFusion(), /*isWritten=*/true);
    if (!plan)
      return op.unfuse(rewriter);
    op.setTileAttr(plan->tile);
    op.setSchedulesAttr(plan->schedules);
    setRivals(op, plan->rivals);
  }

private:
  std::string explainObstacle(const Fusion &fusion) const;

  CostModel model;
  FuseMode mode;
  bool overlaps;
  GemmMode gemm;
  bool tunes;
  mutable IndependentWork work;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_FUSE_FUSIONPOLICY_H
