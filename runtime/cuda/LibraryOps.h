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
  /// For a fused op that has neither a GEMM kernel nor NCCL. `collective` takes
  /// an input and a result.
  PreparedOp prepareAround(const Op &op, PreparedOp collective);
  /// Collective. Null if the op does not communicate.
  Communicator *findCommunicator(const Op &op);

  /// Collective. Runs each prepared op once on zeros. The libraries load
  /// kernels and connect peers on first use, which must not happen later, while
  /// a generated kernel spins. `wait` must wait for the stream.
  void finishPreparing(const std::function<void()> &wait);

  void endWarmUp();

  /// How many pieces of fused ops have been enqueued.
  uint64_t countPieces() const { return pieces; }

  void checkHealth() const;
  /// Collective.
  void close();
  void abort();

private:
  void prepareGemms(const Op &op);
  void run(const OpCall &call, Communicator *communicator);
  /// `communicate` takes the input and the result of the op's collective.
  template <typename Communicate>
  void runInTurn(OpCall call, Communicate communicate);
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
  std::optional<Owned<cu::Event>> betweenStreams;
  uint64_t pieces = 0;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_LIBRARYOPS_H
