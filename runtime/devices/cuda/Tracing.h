//===- Tracing.h - NVTX ranges for profilers --------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_TRACING_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_TRACING_H

#include "core/Device.h"

namespace commfuse::runtime::cuda {

/// Runs `run` in a range that is named after the op and its source location, if
/// the runtime was built with NVTX's headers.
PreparedOp addTraceRange(const Op &op, PreparedOp run);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_TRACING_H
