//===- BlasLtDouble.h - A double of cuBLASLt --------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_DOUBLES_BLASLTDOUBLE_H
#define COMMFUSE_RUNTIME_SIM_DOUBLES_BLASLTDOUBLE_H

#include "cuda/BlasLt.h"

#include <atomic>

namespace commfuse::runtime::doubles {

/// Computes with oneDNN, in the order of the simulator's streams. It checks
/// shapes, types, alignment and workspace, and refuses what it does not model.
const lt::Api &getBlasLt();

/// By all ranks of the process, for tests of what overlaps.
inline std::atomic<int> computedProducts;

} // namespace commfuse::runtime::doubles

#endif // COMMFUSE_RUNTIME_SIM_DOUBLES_BLASLTDOUBLE_H
