//===- CostModel.h - Predicted times ----------------------------*- C++ -*-===//
//
// Closed forms over a target profile. All times are in microseconds, and none
// depends on the rank, so all ranks decide alike.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_COSTMODEL_COSTMODEL_H
#define COMMFUSE_COSTMODEL_COSTMODEL_H

#include "commfuse/CostModel/Collectives.h"
#include "commfuse/CostModel/Layout.h"

namespace mlir::commfuse {

/// GEMMs and the collective that they might be fused with.
struct Fusion {
  /// AllGatherGemm or GemmReduceScatter.
  LaunchKind kind;
  GroupsAttr groups;
  SmallVector<ProductAttr> products;
  bool returnsGathered = false;

  static Fusion of(AllGatherGemmOp op);
  static Fusion of(GemmReduceScatterOp op);

  /// What one member passes to one other.
  double getChunkBytes() const;
};

/// The course of a fused op, from its start.
struct FusedTimes {
  double gemmEndUs;
  double transferStartUs, transferEndUs;
  /// After the kernel that collects the result, if there is one.
  double endUs;
  int64_t hostCalls;
};

class CostModel {
public:
  explicit CostModel(TargetProfile profile) : profile(std::move(profile)) {}

  const TargetProfile &getProfile() const { return profile; }

  /// A kernel that reads and writes `bytes` in all.
  double streamingUs(double bytes) const;
  double copiesUs(ArrayRef<LayoutCopy> copies) const;
  double libraryGemmUs(ProductAttr product) const;
  double generatedGemmUs(ProductAttr product, TileAttr tile) const;
  /// A linalg op, or a tensor op that moves data. Zero for any other.
  double localOpUs(Operation *op) const;

  /// What `op` asks of the links; nothing unless it is a collective.
  std::optional<Collective> getCollective(Operation *op) const;
  Collective getCollective(const Fusion &fusion) const;

  /// The library's collective and GEMMs, one after another.
  double unfusedUs(const Fusion &fusion) const;
  /// `tile` is null on CPUs.
  FusedTimes timeFused(const Fusion &fusion, TileAttr tile) const;
  double fusedUs(const Fusion &fusion, TileAttr tile) const {
    return timeFused(fusion, tile).endUs;
  }

  /// The most nodes that one group has members on.
  int64_t countNodes(GroupsAttr groups) const;
  bool spansNodes(GroupsAttr groups) const { return countNodes(groups) > 1; }

private:
  FusedTimes timeAllGatherGemm(const Fusion &fusion, TileAttr tile) const;
  FusedTimes timeGemmReduceScatter(const Fusion &fusion, TileAttr tile) const;

  TargetProfile profile;
};

enum class Execution {
  AsDecided,
  /// With library GEMMs and collectives, one after another.
  LibraryOnly
};

/// The time of `op` and all that it holds, on the timeline of an idle machine.
/// An all-reduce without an algorithm takes the fastest.
double predictUs(Operation *op, const CostModel &model,
                 Execution execution = Execution::AsDecided);

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_COSTMODEL_H
