//===- Patterns.h - The lowerings of the tile ops ---------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_TILETONVVM_PATTERNS_H
#define COMMFUSE_LIB_CONVERSION_TILETONVVM_PATTERNS_H

#include "Target/KernelBuilder.h"

namespace mlir::commfuse::kernel {

/// These two give further tile ops, which have no regions.
LogicalResult lowerLoop(tile::LoopOp op, PatternRewriter &rewriter);
LogicalResult lowerAwait(tile::AwaitOp op, PatternRewriter &rewriter);

/// For flags, counters, barriers and peers' addresses.
void populateSynchronizationPatterns(RewritePatternSet &patterns);

/// Moves `body` to the insertion point, and returns what it has yielded.
inline SmallVector<Value> inlineHere(KernelBuilder &b,
                                     PatternRewriter &rewriter, Block *body,
                                     ValueRange arguments = {}) {
  Operation *yield = body->getTerminator();
  rewriter.inlineBlockBefore(body, b.getInsertionBlock(), b.getInsertionPoint(),
                             arguments);
  SmallVector<Value> values(yield->getOperands());
  rewriter.eraseOp(yield);
  return values;
}

/// Replaces `op` by a short form, if its epilogue is a GELU, a SiLU or the like
/// with a result of 16 bits.
LogicalResult lowerActivation(tile::ApplyOp op, tile::EpilogueOp epilogue);

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_TILETONVVM_PATTERNS_H
