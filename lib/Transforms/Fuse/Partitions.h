//===- Partitions.h - Which all-to-alls to put together ---------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_FUSE_PARTITIONS_H
#define COMMFUSE_LIB_TRANSFORMS_FUSE_PARTITIONS_H

#include "commfuse/CostModel/Tables.h"
#include "commfuse/Transforms/Passes.h"

namespace mlir::commfuse {

/// An all-to-all that needs none of the others in its list.
struct Candidate {
  Operation *op;
  TableLoad load;
  /// The local work that only it needs, and that needs only it. Other groups
  /// can be under way during that work.
  double beforeUs = 0, afterUs = 0;
};

/// Its time as an op of its own.
double aloneUs(const CostModel &model, const Candidate &candidate);

/// Groups of places in a list of candidates. All is in ascending order.
using Partition = std::vector<SmallVector<size_t, 1>>;

/// `Auto` takes the partition that is fastest as a pipeline of the work before,
/// the exchanges and the work after. It tries a few hundred, whatever the
/// number of candidates.
Partition makePartition(ArrayRef<Candidate> candidates, GroupMode mode,
                        int64_t thresholdBytes, const CostModel &model,
                        bool overlaps);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_FUSE_PARTITIONS_H
