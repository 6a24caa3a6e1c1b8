//===- Reduce.h - Combining the members' vectors ----------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_REDUCE_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_REDUCE_H

#include "Target/KernelBuilder.h"

namespace mlir::commfuse::kernel {

/// A vector of 16-bit floats as f32, and any other as it is.
Value widen(KernelBuilder &b, Value vector);
/// The reverse, which rounds.
Value narrow(KernelBuilder &b, Value vector, VectorType stored);

/// Reduces a vector of each member, in member order and in at least f32. So the
/// bits depend on nothing but the values.
Value reduce(KernelBuilder &b, Reduction reduction, int64_t members,
             function_ref<Value(int64_t)> getTerm);

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_REDUCE_H
