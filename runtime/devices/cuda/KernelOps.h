//===- KernelOps.h - Ops that generated kernels carry out -------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_KERNELOPS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_KERNELOPS_H

#include "transports/peer/Channels.h"
#include "devices/cuda/Kernels.h"

namespace commfuse::runtime::cuda {

class KernelOps {
public:
  KernelOps(Gpu &gpu, const RankSetup &setup);

  /// A copy, a kernel, or a GEMM that has a kernel.
  PreparedOp prepareLocal(const Op &op);
  /// Of a fused op that has no GEMM kernel, this is the collective alone.
  PreparedOp prepareOnChannel(const Op &op, const Channel &channel);
  /// A fused op without the copies to peers, and what they must wait for.
  PreparedOp prepareWithoutCopies(const Op &op, const Channel &channel);
  /// What is left of an all-reduce with a norm when NCCL has made the sum.
  PreparedOp prepareNormAlone(const Op &op);

  const Kernels &getKernels() const { return kernels; }

private:
  /// Takes the operands up to the last GEMM's, and returns that GEMM's result.
  Address launchGemms(Kernel &kernel, OpCall &call, const Channel *channel);

  Gpu &gpu;
  RankSetup setup;
  Kernels kernels;
  Owned<cu::Event> forked, joined;
  /// Keeps its capacity from launch to launch.
  std::vector<GemmOperands> gemms;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_KERNELOPS_H
