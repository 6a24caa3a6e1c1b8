//===- Tracing.h - NVTX ranges for profilers --------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_TRACING_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_TRACING_H

#include <string>

namespace commfuse::runtime::cuda {

/// Does nothing unless a profiler is attached.
class TraceRange {
public:
  explicit TraceRange(const std::string &name);
  TraceRange(const TraceRange &) = delete;
  ~TraceRange();
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_TRACING_H
