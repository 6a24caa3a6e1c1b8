//===- LibraryOps.h - Ops that cuBLASLt and NCCL carry out ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_LIBRARYOPS_H
#define COMMFUSE_RUNTIME_CUDA_LIBRARYOPS_H

#include "cuda/Communicator.h"
#include "cuda/LibraryGemms.h"
#include "cuda/Platform.h"

namespace commfuse::runtime::cuda {

/// Loads each library only if an op needs it.
class LibraryOps {
public:
  LibraryOps(Gpu &gpu, const Platform &platform, const RankSetup &setup)
      : gpu(gpu), platform(platform), setup(setup) {}

  /// Collective. Takes a GEMM, a collective, or a fused op, which it splits.
  PreparedOp prepare(const Op &op);
  /// Collective. Null if the op does not communicate.
  Communicator *findCommunicator(const Op &op);

  /// Collective. Runs each prepared op once on zeros. The libraries load
  /// kernels and connect peers on first use, which must not happen later, while
  /// a generated kernel spins. `wait` must wait for the stream.
  void finishPreparing(const std::function<void()> &wait);

  void checkHealth() const;
  /// Collective.
  void close();
  void abort();

private:
  void run(OpCall call, Communicator *communicator);
  void runCollective(const OpCall &call, Communicator &communicator);

  Gpu &gpu;
  const Platform &platform;
  RankSetup setup;
  std::vector<const Op *> prepared;
  std::optional<LibraryGemms> gemms;
  std::map<Groups, Communicator> communicators;
  /// Holds the value between the two halves of a split op, or a collective's
  /// input and result with their chunks in order.
  Address intermediate = 0;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_LIBRARYOPS_H
