//===- Communicator.h - One NCCL communicator -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_COMMUNICATOR_H
#define COMMFUSE_RUNTIME_CUDA_COMMUNICATOR_H

#include "core/Device.h"
#include "cuda/Nccl.h"

namespace commfuse::runtime::cuda {

/// Non-blocking, so that every wait for NCCL has a deadline and an abort is
/// safe. It is aborted on destruction unless it was closed.
class Communicator {
public:
  /// Collective over all ranks; each joins its own group.
  Communicator(const nccl::Api &api, const RankSetup &setup,
               const Groups &groups);

  /// Enqueues the collective that the op is or contains, unless that is an
  /// all-reduce. Its chunks must be in order.
  void enqueue(const OpCall &call, Address input, Address result,
               cu::Stream stream) {
    enqueue(call.op, call.chunkBytes(), input, result, stream);
  }
  /// The same with chunks of `chunk` bytes.
  void enqueue(const Op &op, size_t chunk, Address input, Address result,
               cu::Stream stream);
  /// Of all parts at once.
  void enqueueAllReduce(const OpCall &call, cu::Stream stream);
  /// These two are for an exchange of tables. Its messages to and from each
  /// other member lie `stride` bytes apart, and empty ones are left out.
  void enqueueGather(const Op &op, Address input, Address result, size_t bytes,
                     cu::Stream stream);
  void enqueueMessages(const Op &op, Address outbox,
                       std::span<const size_t> sentBytes, Address inbox,
                       std::span<const size_t> receivedBytes, size_t stride,
                       cu::Stream stream);
  /// Throws if NCCL has no such collective.
  static void checkSupported(const Op &op);

  /// Throws if `result` is an error. `action`, and `op` if there is one,
  /// complete "NCCL cannot ...".
  void check(nccl::Result result, std::string_view action,
             const Op *op = nullptr) const;
  /// Polls until the latest call has completed on the host. Throws if it fails.
  void settle(std::string_view action, const Op *op = nullptr) const;
  /// Throws if work that is on a stream has failed.
  void checkHealth() const;

  /// From now on, enqueuing an op may take only as long as the time-out.
  void endWarmUp() { isWarm = true; }

  /// Collective over all ranks.
  void close();
  void abort() { comm.reset(); }

  nccl::Comm get() const { return comm.get(); }

private:
  nccl::Result getState() const;
  /// Calls `add` with 0 to `count` - 1 in one group.
  template <typename Add>
  nccl::Result inGroup(size_t count, Add add);
  /// Until a call has settled, its work may not be on the stream.
  void complete(nccl::Result started, const Op &op) const;

  const nccl::Api &api;
  RankSetup setup;
  Membership group;
  bool isWarm = false;
  std::unique_ptr<nccl::OpaqueComm, nccl::Result (*)(nccl::Comm)> comm;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_COMMUNICATOR_H
