//===- NcclState.h - What the parts of the NCCL double share ----*- C++ -*-===//
//
// The functions of the table hold the world's lock. Tasks, which run under the
// simulator's lock, never take it.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_DOUBLES_NCCLSTATE_H
#define COMMFUSE_RUNTIME_SIM_DOUBLES_NCCLSTATE_H

#include "core/Error.h"
#include "core/Operands.h"
#include "sim/Simulator.h"
#include "sim/doubles/NcclDouble.h"

#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <set>

namespace commfuse::runtime::nccl {

struct Clique;

/// The calls of several ranks that belong together.
struct Meeting {
  struct Arrival {
    /// Orders the calls of all communicators.
    uint64_t time;
    Address input, result;
  };

  bool isComplete() const {
    return std::cmp_equal(arrivals.size(), task->parts);
  }

  Clique *clique;
  /// The call with all that the ranks must agree on.
  std::string signature;
  /// By rank.
  std::map<int, Arrival> arrivals;
  std::shared_ptr<sim::HostTask> task = std::make_shared<sim::HostTask>();
  bool isMismatched = false;
};

/// The communicators that were created from one id.
struct Clique {
  /// Null before a rank has joined and after it has gone.
  std::vector<Comm> members;
  /// Of the ranks that have joined, by rank.
  std::map<int, int> gpus;
  /// Meetings that await a rank, by sender, receiver and sequence number. The
  /// first two are kEveryRank for a collective.
  std::map<std::tuple<int, int, int>, std::shared_ptr<Meeting>> open;
  /// For an abort to cancel.
  std::list<std::weak_ptr<sim::HostTask>> tasks;
  /// Beside the one that NCCL's own collectives have.
  bool hasMulticastObject = false;
};

constexpr int kEveryRank = -1;

struct OpaqueComm {
  int size() const { return clique->members.size(); }

  std::shared_ptr<Clique> clique;
  int rank, gpu;
  bool isBlocking;
  /// Success, InProgress, or a fatal error.
  Result state = Result::Success;
  /// Tries to complete the call in progress.
  std::function<bool()> advance;
  int pollsLeft = 0;
  /// The sequence number of the next call, by sender and receiver.
  std::map<std::pair<int, int>, int> sequence;
  int calls = 0;
  bool finalized = false;
  std::set<std::pair<std::string, bool>> connectedAlgorithms;

  struct Mapped {
    size_t offset, bytes;
    /// Of the members' memory, and then any for multicast.
    std::vector<cu::DevicePtr> addresses;
  };
  /// By their headers in device memory.
  std::map<Window, Mapped> windows;
  /// Where this rank maps the first member's windows.
  Address flatBase = 0;
  /// Set if a device communicator of 2.28 has asked for multicast.
  Address multicastBase = 0;
};

/// A call that is bound for a stream.
struct Transfer {
  Comm comm;
  std::string signature;
  int sender = kEveryRank, receiver = kEveryRank;
  Address input = 0, result = 0;
  cu::Stream stream = nullptr;
  std::function<void(const Meeting &, sim::TaskMemory &)> compute;
};

struct World {
  std::mutex mutex;
  doubles::NcclModel model;
  std::string lastError;
  uint64_t clock = 0;
  /// By id.
  std::map<uint64_t, std::weak_ptr<Clique>> cliques;
  /// The sizes of what memAlloc has returned.
  std::map<Address, size_t> allocations;
  Address nextFlatBase = sim::kPlacedAddresses;
  doubles::NcclUsage usage;
};

World &getWorld();

/// The calling thread's open group.
struct CallGroup {
  int depth = 0;
  std::vector<Transfer> transfers;
};

CallGroup &getCallGroup();

/// Thrown inside the double, and returned at its surface.
struct Refusal {
  Result result;
  std::string reason;
};

template <typename... Parts>
void require(bool condition, Result otherwise, const Parts &...reason) {
  if (!condition)
    throw Refusal{otherwise, concat(reason...)};
}

/// Runs `body` under the lock. A refusal other than InvalidArgument is fatal to
/// `comm`, which may be null.
Result atSurface(Comm comm, const std::function<Result()> &body);

/// The same, and for a blocking communicator then waits for the call's end.
Result atSurfaceUntilDone(const Comm &comm,
                          const std::function<Result()> &body);

/// Refuses unless `comm` may take a new call.
void requireReady(Comm comm);

/// Starts a call that completes after a few polls, and once `advance` is true.
Result begin(Comm comm, std::function<bool()> advance);

/// Adds this rank's call to the meeting that it belongs to.
std::shared_ptr<Meeting> attend(const Transfer &transfer);

/// Starts a collective that has no work for a stream.
Result beginOnHost(
    Comm comm, std::string signature,
    std::function<void(const Meeting &)> finish = [](const Meeting &) {},
    Address input = 0);

/// The ranks of its node that a rank can map, as NCCL counts them.
Team findTeam(Comm comm);
int countMulticastObjects();
void unmap(Comm comm, Window window);

void addTransfers(Api &api);
void addWindows(Api &api, int version);

} // namespace commfuse::runtime::nccl

#endif // COMMFUSE_RUNTIME_SIM_DOUBLES_NCCLSTATE_H
