//===- Tracing.cpp - NVTX ranges for profilers ----------------------------===//

#include "devices/cuda/Tracing.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#endif

namespace commfuse::runtime::cuda {

#ifdef NVTX_VERSION
TraceRange::TraceRange(const std::string &name) {
  nvtxRangePushA(name.c_str());
}
TraceRange::~TraceRange() { nvtxRangePop(); }
#else
TraceRange::TraceRange(const std::string &) {}
TraceRange::~TraceRange() = default;
#endif

} // namespace commfuse::runtime::cuda
