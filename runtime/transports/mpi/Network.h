//===- Network.h - Messages over MPI, with bounded waits --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORK_H
#define COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORK_H

#include "core/Backoff.h"
#include "core/Posix.h"
#include "transports/mpi/Mpi.h"

#include <climits>
#include <condition_variable>
#include <mutex>
#include <vector>

namespace commfuse::runtime::mpi {

/// Works on a duplicate of a communicator, whose errors return. MPI cannot take
/// a message back, so all of them lie in memory from `allocate`, which stays
/// for good if one never finishes.
class Network {
public:
  /// Sizes are rounded up to whole words, which MPI counts in an int.
  static constexpr size_t kWordBytes = sizeof(uint64_t);
  static constexpr size_t kMostBytes = INT_MAX * kWordBytes;
  /// `gather` has this tag, and callers may have those above it.
  static constexpr int kGatherTag = 1;

  struct Request {
    Handle handle = 0;
    bool isActive = false;
  };

  /// Unmaps a buffer, unless a message that may use it has not finished.
  struct Release {
    void operator()(Mapping *mapping) const {
      if (network->activeRequests == 0)
        delete mapping;
    }
    Network *network;
  };
  using Buffer = std::unique_ptr<Mapping, Release>;

  /// In words, for each member of a group. MPI may read them until it is done.
  struct Slices {
    Slices(Network &network, size_t members)
        : memory(network.allocate(2 * members * sizeof(int))),
          counts(reinterpret_cast<int *>(memory->data()), members),
          starts(counts.data() + members, members) {}

    Buffer memory;
    std::span<int> counts, starts;
  };

  /// Collective. `patience` is for this and for `gather`.
  Network(const Api &api, Handle original, Milliseconds patience);
  Network(const Network &) = delete;
  ~Network();

  int rank() const { return ownRank; }
  int size() const { return ranks; }

  /// Pages cost nothing until they are written.
  Buffer allocate(size_t bytes);

  Request send(int peer, int tag, const std::byte *from, size_t bytes);
  /// The message may be shorter.
  Request receive(int peer, int tag, std::byte *to, size_t bytes);

  /// Collective, and without a deadline, so all ranks must have just met.
  Handle split(int groupIndex, int index);
  Request allToAllV(Handle group, const std::byte *from, const Slices &sent,
                    std::byte *to, const Slices &received);

  /// Returns false if `request` has not finished `timeout` after `since` began.
  [[nodiscard]] bool await(Request &request, const Backoff &since,
                           Milliseconds timeout);

  /// Collective. Each of the first `readers` ranks gets every rank's bytes.
  void gather(const void *own, void *all, size_t bytes, int readers);

  /// MPI moves data only inside its calls, so a thread makes them while
  /// requests are active. That needs MPI_THREAD_SERIALIZED.
  void progressInBackground();
  bool progressesInBackground() const { return poller.joinable(); }
  /// After this, the thread makes no more calls.
  void stopBackground();

private:
  void check(int status, std::string_view action) const;
  template <typename Post>
  Request post(std::string_view action, Post call);
  void poll(const std::stop_token &stop);

  const Api &api;
  Milliseconds patience;
  int ownRank = 0, ranks = 0;
  /// On the heap, so that it can be left to an operation that never ends.
  std::unique_ptr<Handle> comm = std::make_unique<Handle>();
  std::vector<Handle> groups;

  /// Held for every call to MPI that may meet the poller's.
  std::mutex mutex;
  std::condition_variable_any posted;
  int activeRequests = 0;
  Buffer gathered = allocate(0);
  std::jthread poller;
};

} // namespace commfuse::runtime::mpi

#endif // COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORK_H
