//===- HostLoads.h - Elements that a GPU's host cannot read -----*- C++ -*-===//

#ifndef COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_HOSTLOADS_H
#define COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_HOSTLOADS_H

#include "mlir/IR/Operation.h"

namespace mlir::commfuse {

/// The elements that `function` reads outside linalg ops, and the scalars and
/// views that it computes from them.
DenseSet<Value> findLoadedValues(Operation *function);

/// Wraps each linalg op or store that needs such values in an
/// `scf.execute_region` that computes them, and that will be one kernel.
/// Reports any other op that needs one.
LogicalResult sinkLoadedValues(Operation *function);

} // namespace mlir::commfuse

#endif // COMMFUSE_LIB_TRANSFORMS_BUFFERIZE_HOSTLOADS_H
