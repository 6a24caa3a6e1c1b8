//===- IndexUpdates.h - An index_update as loops ----------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_INDEXUPDATES_H
#define COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_INDEXUPDATES_H

#include "commfuse/Dialect/CommFuse.h"

namespace mlir::commfuse {

/// Each replaces an op on buffers. The first is for a CPU.
void lowerToLoops(IndexUpdateOp op);
/// The thread has one element of some slices, and takes their updates in order.
void lowerForThread(IndexUpdateOp op, Value thread);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_CONVERSION_LINALGTOKERNELS_INDEXUPDATES_H
