//===- CostModel.h - Predicted times ----------------------------*- C++ -*-===//
//
// Closed forms over a target profile. All times are in microseconds, and none
// depends on the rank, so all ranks decide alike.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_COSTMODEL_COSTMODEL_H
#define COMMFUSE_COSTMODEL_COSTMODEL_H

#include "commfuse/CostModel/TargetProfile.h"
#include "commfuse/Dialect/CommFuse.h"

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

class CostModel {
public:
  explicit CostModel(TargetProfile profile) : profile(std::move(profile)) {}

  const TargetProfile &getProfile() const { return profile; }

  /// A kernel that reads and writes `bytes` in all.
  double streamingUs(double bytes) const;
  double libraryGemmUs(ProductAttr product) const;
  double generatedGemmUs(ProductAttr product, TileAttr tile) const;
  double libraryCollectiveUs(LaunchKind kind, GroupsAttr groups,
                             double chunkBytes) const;

  double unfusedUs(const Fusion &fusion) const;
  /// `tile` is null on CPUs.
  double fusedUs(const Fusion &fusion, TileAttr tile) const;

  bool spansNodes(GroupsAttr groups) const;

private:
  double allGatherGemmUs(const Fusion &fusion, TileAttr tile) const;
  double gemmReduceScatterUs(const Fusion &fusion, TileAttr tile) const;
  /// One tile, with a multiprocessor to itself.
  double tileUs(ProductAttr product, TileAttr tile) const;

  TargetProfile profile;
};

enum class Execution { AsDecided, LibraryOnly };

/// The time of `op` and all that it holds, one after another.
double predictUs(Operation *op, const CostModel &model,
                 Execution execution = Execution::AsDecided);

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_COSTMODEL_H
