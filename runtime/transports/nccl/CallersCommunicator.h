//===- CallersCommunicator.h - Meeting over the caller's NCCL ---*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_NCCL_CALLERSCOMMUNICATOR_H
#define COMMFUSE_RUNTIME_TRANSPORTS_NCCL_CALLERSCOMMUNICATOR_H

#include "core/Backoff.h"
#include "devices/cuda/Gpu.h"
#include "transports/nccl/Nccl.h"

#include <optional>

namespace commfuse::runtime::cuda {

/// It serves only to connect and disconnect. Ops have communicators of their
/// own, because a time-out must abort them, and this one is not ours to abort.
class CallersCommunicator {
public:
  CallersCommunicator(const cu::Driver &driver, const nccl::Api &api,
                      nccl::Comm comm, Milliseconds patience);
  ~CallersCommunicator();

  void allGather(const void *own, void *all, size_t bytes);

  int rank = 0, size = 0, ordinal = 0;

private:
  void check(nccl::Result result) const;
  /// Polls until NCCL has no call in progress and the stream is idle.
  void await() const;

  const nccl::Api &api;
  nccl::Comm comm;
  Milliseconds patience;
  std::optional<Gpu> gpu;
  std::optional<Allocations> memory;
  Address buffer = 0;
  size_t bufferBytes = 0;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_NCCL_CALLERSCOMMUNICATOR_H
