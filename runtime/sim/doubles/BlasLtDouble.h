//===- BlasLtDouble.h - A double of cuBLASLt --------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_DOUBLES_BLASLTDOUBLE_H
#define COMMFUSE_RUNTIME_SIM_DOUBLES_BLASLTDOUBLE_H

#include "devices/cuda/BlasLt.h"

#include <atomic>

namespace commfuse::runtime::doubles {

/// Computes with oneDNN, in the order of the simulator's streams. It checks
/// shapes, types, alignment and workspace, and refuses what it does not model.
const lt::Api &getBlasLt();

/// By all ranks of the process, for tests: all products, those in TF32, the
/// kernels that handles have loaded for their first use, and the products whose
/// clusters have eight blocks, which is the first choice.
inline std::atomic<int> computedProducts, tf32Products, loadedKernels,
    productsInLargeClusters;
/// Of the latest product. Zero stands for all.
inline std::atomic<int> targetedMultiprocessors;

} // namespace commfuse::runtime::doubles

#endif // COMMFUSE_RUNTIME_SIM_DOUBLES_BLASLTDOUBLE_H
