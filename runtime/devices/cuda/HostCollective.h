//===- HostCollective.h - A reference where there is no NCCL ----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_HOSTCOLLECTIVE_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_HOSTCOLLECTIVE_H

#include "devices/cuda/GpuContext.h"

namespace commfuse::runtime::cuda {

/// For ranks that share a process. The step waits for the stream and for all
/// ranks, so it serves only to check other alternatives.
PreparedStep prepareHostCollective(GpuContext &context, const Op &op,
                                   const schema::Step &step);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_HOSTCOLLECTIVE_H
