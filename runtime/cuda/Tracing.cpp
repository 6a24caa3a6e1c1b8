//===- Tracing.cpp - NVTX ranges for profilers ----------------------------===//

#include "cuda/Tracing.h"

#if __has_include(<nvtx3/nvtx3.hpp>)
#include <nvtx3/nvtx3.hpp>
#endif

namespace commfuse::runtime::cuda {

PreparedOp addTraceRange(const Op &op, PreparedOp run) {
#ifdef NVTX_VERSION
  return [name = op.describe(), run = std::move(run)](OpCall call) {
    nvtx3::scoped_range range(name.c_str());
    run(call);
  };
#else
  return run;
#endif
}

} // namespace commfuse::runtime::cuda
