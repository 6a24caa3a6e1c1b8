//===- Communicator.h - One NCCL communicator -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_NCCL_COMMUNICATOR_H
#define COMMFUSE_RUNTIME_TRANSPORTS_NCCL_COMMUNICATOR_H

#include "devices/cuda/Gpu.h"
#include "devices/cuda/Platform.h"

#include <mutex>

namespace commfuse::runtime::cuda {

/// It is blocking, since otherwise NCCL starts a thread for every collective.
/// So calls that wait for other ranks run on threads of ours, with a deadline,
/// and the watchdog looks after the rest. It is aborted on destruction unless
/// it was closed.
class Communicator {
public:
  /// Collective over all ranks; each joins its own group.
  Communicator(const Gpu &gpu, const nccl::Api &api, const ContextSetup &setup,
               const Groups &groups);
  ~Communicator() { abort(); }

  /// The members' chunks must be in order. A member that a permute sends
  /// nothing keeps what its result holds.
  void enqueue(const CollectiveCall &call, cu::Stream stream);
  /// Of `count` signed 64-bit words, in place.
  void enqueueMaxima(const Op &op, Address words, size_t count,
                     cu::Stream stream);
  /// These two are for an exchange of tables. Its messages to and from each
  /// other member lie `stride` bytes apart, and empty ones are left out.
  void enqueueGather(const Op &op, Address input, Address result, size_t bytes,
                     cu::Stream stream);
  void enqueueMessages(const Op &op, Address outbox,
                       std::span<const size_t> sentBytes, Address inbox,
                       std::span<const size_t> receivedBytes, size_t stride,
                       cu::Stream stream);
  /// Throws if NCCL has no such collective.
  static void checkSupported(const Op &op, const schema::Collective &spec);

  /// Throws if `result` is an error. `action`, and `op` if there is one,
  /// complete "NCCL cannot ...".
  void check(nccl::Result result, std::string_view action,
             const Op *op = nullptr) const;
  /// Makes a collective call of NCCL's, which may write to `*out` and must
  /// refer to nothing else of the caller's.
  template <typename Out, typename Call>
  Out runBounded(std::string_view action, Call call) {
    auto out = std::make_shared<Out>();
    awaitCall(action, gpu.runDetached([&api = api, out, call, comm = get()] {
      return call(api, comm, out.get());
    }));
    return *out;
  }

  /// Throws if work on a stream has failed, or a thread is stuck in enqueuing.
  /// Any thread may call this and `abort`.
  void checkHealth() const;
  void abort();
  /// Collective over all ranks.
  void close();

  /// Null once it is aborted.
  nccl::Comm get() const { return comm; }

  const nccl::Api &api;
  const Membership group;
  /// NCCL connects ranks in the first calls of each kind, which takes long.
  std::atomic<bool> isWarmingUp = true;
  /// Whether an op or a window relies on it.
  std::atomic<bool> isInUse = false;
  std::atomic<bool> hasCollectives = false;

private:
  void enqueuePermute(const CollectiveCall &call, cu::Stream stream);
  nccl::Result getState() const;
  Milliseconds getPatience() const;
  void awaitCall(std::string_view action, std::future<nccl::Result> outcome);
  /// NCCL_COMM_BLOCKING=0 leaves calls in progress, whatever we ask for.
  void settle(nccl::Result started, std::string_view action,
              const Op *op = nullptr) const;
  /// Calls `add` with the communicator and 0 to `count` - 1, in one group.
  template <typename Add>
  void enqueueGroup(const Op &op, size_t count, Add add);

  const Gpu &gpu;
  ContextSetup setup;
  std::atomic<nccl::Comm> comm = nullptr;
  /// Held while an op is enqueued, since that time.
  mutable std::timed_mutex entered;
  std::atomic<Clock::time_point> enteredAt = Clock::time_point::max();
};

/// One for each list of groups, for all programs of a context.
class Communicators {
public:
  Communicators(const Gpu &gpu, const Platform &platform,
                const ContextSetup &setup)
      : gpu(gpu), platform(platform), setup(setup) {}

  /// Collective, the first time.
  Communicator &get(const Groups &groups);
  /// Collective. Makes the next `get` start afresh. Throws if it is in use.
  void discard(const Groups &groups, std::string_view reason);
  size_t size() const { return list().size(); }

  void setWarmingUp(bool isWarmingUp);
  void checkHealth() const;
  /// Stops all collectives. An abort also unmaps a communicator's windows,
  /// which enqueued kernels may still write, so one that has only windows is
  /// spared.
  void abort();
  /// Collective.
  void close();

private:
  std::vector<std::shared_ptr<Communicator>> list() const;

  const Gpu &gpu;
  const Platform &platform;
  ContextSetup setup;
  mutable std::mutex mutex;
  std::map<Groups, std::shared_ptr<Communicator>> all;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_NCCL_COMMUNICATOR_H
