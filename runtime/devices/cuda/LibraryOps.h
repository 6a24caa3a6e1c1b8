//===- LibraryOps.h - Ops that cuBLASLt and NCCL carry out ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_LIBRARYOPS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_LIBRARYOPS_H

#include "devices/cuda/GpuContext.h"

namespace commfuse::runtime::cuda {

/// Loads each library only if an op needs it.
class LibraryOps {
public:
  explicit LibraryOps(GpuContext &context)
      : context(context), gpu(context.gpu) {}

  /// What an op needs for the value between its two halves, or for a
  /// collective's input and result with their chunks in order.
  static size_t findIntermediateBytes(const Op &op);

  /// Collective. Takes a GEMM, a collective, or a fused op, which it splits.
  PreparedOp prepare(const Op &op);
  /// For a fused op that has neither a GEMM kernel nor NCCL. `collective` takes
  /// an input and a result.
  PreparedOp prepareAround(const Op &op, PreparedOp collective);
  /// Collective. Null if the op does not communicate.
  Communicator *findCommunicator(const Op &op);

  /// Collective. Runs each prepared op on zeros. The libraries load kernels and
  /// connect peers on first use, which must not happen later, while a generated
  /// kernel spins or a graph is captured.
  void warmUp();

  /// How many pieces of fused ops have been enqueued.
  uint64_t countPieces() const { return pieces; }

private:
  void prepareGemms(const Op &op);
  void run(const OpCall &call, Communicator *communicator);
  /// `communicate` takes the input and the result of the op's collective.
  template <typename Communicate>
  void runInTurn(OpCall call, Communicate communicate);
  void runCollective(const OpCall &call, Communicator &communicator);

  GpuContext &context;
  Gpu &gpu;
  /// With the communicator that each runs on, if any.
  std::vector<std::pair<const Op *, Communicator *>> prepared;
  std::shared_ptr<LibraryGemms> gemms;
  std::optional<Owned<cu::Event>> betweenStreams;
  uint64_t pieces = 0;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_LIBRARYOPS_H
