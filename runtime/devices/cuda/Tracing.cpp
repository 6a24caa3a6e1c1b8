//===- Tracing.cpp - NVTX ranges for profilers ----------------------------===//

#include "devices/cuda/Tracing.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace commfuse::runtime::cuda {

PreparedOp addTraceRange(const Op &op, PreparedOp run) {
#ifdef NVTX_VERSION
  return [name = op.describe(), run = std::move(run)](OpCall call) {
    struct Range {
      explicit Range(const char *name) { nvtxRangePushA(name); }
      ~Range() { nvtxRangePop(); }
    } range(name.c_str());
    run(call);
  };
#else
  return run;
#endif
}

} // namespace commfuse::runtime::cuda
