//===- AllReduceRewrites.h - Cheaper forms of all-reduces -------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_NORMALIZE_ALLREDUCEREWRITES_H
#define COMMFUSE_LIB_TRANSFORMS_NORMALIZE_ALLREDUCEREWRITES_H

#include "commfuse/CostModel/CostModel.h"

namespace mlir::commfuse {

/// Reports that the rewrite `name` was made if it saves time,
/// and that it was not otherwise. Returns which.
bool judgeRewrite(Operation *at, StringRef name, StringRef what, double keptUs,
                  double rewrittenUs, bool isMeasured = false);

/// Makes `op` an all_reduce_norm, if a residual and a norm follow it.
void fuseNorm(AllReduceOp op, const CostModel &model, RewriterBase &rewriter);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_NORMALIZE_ALLREDUCEREWRITES_H
