//===- Libraries.h - The steps that cuBLASLt and NCCL carry out -*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_LIBRARIES_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_LIBRARIES_H

#include "devices/cuda/GpuContext.h"

namespace commfuse::runtime::cuda {

/// Loads each library only if a step needs it.
class Libraries {
public:
  explicit Libraries(GpuContext &context)
      : context(context), gpu(context.gpu) {}

  PreparedStep prepareGemm(const Op &op, const schema::Step &step);
  /// These two are collective.
  PreparedStep prepareCollective(const Op &op, const schema::Step &step);
  Communicator &findCommunicator(const Op &op);

  /// Collective. Runs each prepared step on zeros. The libraries load kernels
  /// and connect peers on first use, which must not happen later, while a
  /// generated kernel spins or a graph is captured.
  void warmUp();

private:
  struct Trial {
    const Op *op;
    const schema::Step *step;
    PreparedStep run;
  };

  PreparedStep keepForWarmUp(const Op &op, const schema::Step &step,
                             PreparedStep run);

  GpuContext &context;
  Gpu &gpu;
  std::shared_ptr<LibraryGemms> gemms;
  /// One for each step, however many ops share it.
  std::vector<Trial> trials;
  std::set<const schema::Step *> tried;
  std::map<Groups, const Op *> communicating;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_LIBRARIES_H
