//===- NcclDouble.cpp - Communicators of the NCCL double ------------------===//

#include "sim/doubles/NcclState.h"

#include <algorithm>
#include <cstring>
#include <thread>

namespace commfuse::runtime::nccl {

using enum Result;

World &getWorld() {
  // Never destroyed, since a watchdog may still ask while the process ends.
  static World &world = *new World;
  return world;
}

CallGroup &getCallGroup() {
  static thread_local CallGroup group;
  return group;
}

Result atSurface(Comm comm, const std::function<Result()> &body) {
  std::scoped_lock lock(getWorld().mutex);
  try {
    return body();
  } catch (const Refusal &refusal) {
    if (!refusal.reason.empty())
      getWorld().lastError = refusal.reason;
    if (comm && refusal.result != InvalidArgument)
      comm->state = refusal.result;
    return refusal.result;
  }
}

/// Completes the call in progress if it can.
static Result poll(Comm comm) {
  if (comm->state == InProgress && --comm->pollsLeft <= 0 && comm->advance())
    comm->state = Success;
  return comm->state;
}

Result atSurfaceUntilDone(const Comm &comm,
                          const std::function<Result()> &body) {
  std::shared_ptr<Clique> clique;
  Result result = atSurface(comm, [&] {
    Result started = body();
    if (started == InProgress && comm->isBlocking)
      clique = comm->clique;
    return started;
  });
  for (; clique && result == InProgress; std::this_thread::yield()) {
    result = atSurface(nullptr, [&] {
      require(std::ranges::count(clique->members, comm), RemoteError,
              "the communicator was aborted");
      comm->pollsLeft = 0;
      try {
        return poll(comm);
      } catch (const Refusal &refusal) {
        // Only a communicator that does not block keeps such an error.
        comm->state =
            refusal.result == InvalidArgument ? Success : refusal.result;
        throw;
      }
    });
  }
  return result;
}

void requireReady(Comm comm) {
  require(comm, InvalidArgument, "the communicator is null");
  require(comm->state != InProgress, InvalidUsage,
          "a call must be polled to success before the next");
  require(comm->state == Success, comm->state, "");
  require(!comm->finalized, InvalidUsage, "the communicator is finalized");
}

Result begin(Comm comm, std::function<bool()> advance) {
  comm->advance = std::move(advance);
  comm->pollsLeft = 2;
  getWorld().usage.threads += !comm->isBlocking;
  return comm->state = InProgress;
}

Result beginOnHost(Comm comm, std::string signature,
                   std::function<void(const Meeting &)> finish, Address input) {
  std::shared_ptr<Meeting> meeting =
      attend({.comm = comm, .signature = std::move(signature), .input = input});
  return begin(comm, [=] {
    if (meeting->isComplete())
      finish(*meeting);
    return meeting->isComplete();
  });
}

namespace {

Result getVersion(int *version) {
  return atSurface(nullptr, [&] {
    *version = getWorld().model.version;
    return Success;
  });
}

const char *getErrorString(Result result) {
  switch (result) {
  case Success:
    return "no error";
  case UnhandledCudaError:
    return "CUDA error";
  case InvalidArgument:
    return "invalid argument";
  case InvalidUsage:
    return "invalid usage";
  case RemoteError:
    return "remote error";
  case InProgress:
    return "in progress";
  }
  return "unknown result";
}

const char *getLastError(Comm) {
  static thread_local std::string copy;
  std::scoped_lock lock(getWorld().mutex);
  copy = getWorld().lastError;
  return copy.c_str();
}

Result getUniqueId(UniqueId *id) {
  return atSurface(nullptr, [&] {
    uint64_t number = ++getWorld().clock;
    *id = {};
    std::memcpy(id, &number, sizeof(number));
    return Success;
  });
}

std::shared_ptr<Clique> findClique(const UniqueId &id, int ranks) {
  uint64_t number;
  std::memcpy(&number, &id, sizeof(number));
  require(number != 0, InvalidArgument, "the id is not from getUniqueId");
  std::shared_ptr<Clique> clique = getWorld().cliques[number].lock();
  if (!clique) {
    getWorld().cliques[number] = clique = std::make_shared<Clique>();
    clique->members.resize(ranks);
  }
  require(std::ssize(clique->members) == ranks, InvalidUsage,
          "ranks disagree on the size of a communicator");
  return clique;
}

Result commInit(Comm *created, int ranks, UniqueId id, int rank,
                Config *config) {
  Comm comm = nullptr;
  return atSurfaceUntilDone(comm, [&] {
    require(rank >= 0 && rank < ranks, InvalidArgument, "no such rank");
    require(config && config->magic == kMagic, InvalidArgument,
            "the configuration is not initialised");
    require(getCallGroup().transfers.empty(), InvalidUsage,
            "initialisation cannot share a group with communication");
    int gpu = sim::currentGpu();
    require(gpu >= 0, UnhandledCudaError, "no context is current");
    std::shared_ptr<Clique> clique = findClique(id, ranks);
    for (auto [other, otherGpu] : clique->gpus) {
      require(other != rank, InvalidUsage, "rank ", rank, " joins twice");
      require(otherGpu != gpu, InvalidUsage, "ranks ", other, " and ", rank,
              " are on one GPU");
    }
    clique->gpus[rank] = gpu;
    *created = comm = clique->members[rank] =
        new OpaqueComm{clique, rank, gpu, config->blocking != 0};
    ++getWorld().usage.initializations;
    return beginOnHost(comm, "init", [](const Meeting &) {
      constexpr int kObjectsOfASwitch = 128;
      require(countMulticastObjects() <= kObjectsOfASwitch, UnhandledCudaError,
              "the switch has no more multicast objects");
    });
  });
}

Result commGetAsyncError(Comm comm, Result *state) {
  if (!comm)
    return InvalidArgument;
  *state = atSurface(comm, [&] {
    if (!comm->isBlocking)
      return poll(comm);
    return comm->state == InProgress ? Success : comm->state;
  });
  return Success;
}

Result commFinalize(Comm comm) {
  return atSurfaceUntilDone(comm, [&] {
    requireReady(comm);
    comm->finalized = true;
    return beginOnHost(comm, "finalize");
  });
}

Result leave(Comm comm) {
  while (!comm->windows.empty())
    unmap(comm, comm->windows.begin()->first);
  comm->clique->members[comm->rank] = nullptr;
  delete comm;
  return Success;
}

Result commDestroy(Comm comm) {
  return atSurface(comm, [&] {
    require(comm, InvalidArgument, "the communicator is null");
    require(comm->finalized && comm->state == Success, InvalidUsage,
            "finalize a communicator before destroying it, or abort it");
    return leave(comm);
  });
}

Result commAbort(Comm comm) {
  return atSurface(comm, [&] {
    require(comm, InvalidArgument, "the communicator is null");
    // A cancelled task has written nothing, which the other ranks must learn.
    for (const std::weak_ptr<sim::HostTask> &pending : comm->clique->tasks) {
      std::shared_ptr<sim::HostTask> task = pending.lock();
      if (!task)
        continue;
      sim::cancelTask(task);
      for (Comm member : comm->clique->members)
        if (member &&
            (member->state == Success || member->state == InProgress)) {
          member->state = RemoteError;
          getWorld().lastError = concat("rank ", comm->rank, " has aborted");
        }
    }
    comm->clique->tasks.clear();
    return leave(comm);
  });
}

template <auto Property>
Result ask(Comm comm, int *answer) {
  return atSurface(comm, [&] {
    requireReady(comm);
    *answer = std::invoke(Property, comm);
    return Success;
  });
}

Api makeApi(int version) {
  Api api{.getVersion = getVersion,
          .getErrorString = getErrorString,
          .getLastError = getLastError,
          .getUniqueId = getUniqueId,
          .commInit = commInit,
          .commGetAsyncError = commGetAsyncError,
          .commFinalize = commFinalize,
          .commDestroy = commDestroy,
          .commAbort = commAbort,
          .commCount = ask<&OpaqueComm::size>,
          .commUserRank = ask<&OpaqueComm::rank>,
          .commCuDevice = ask<&OpaqueComm::gpu>};
  addTransfers(api);
  addWindows(api, version);
  return api;
}

} // namespace
} // namespace commfuse::runtime::nccl

namespace commfuse::runtime::doubles {

NcclUsage getNcclUsage() {
  nccl::World &world = nccl::getWorld();
  std::scoped_lock lock(world.mutex);
  NcclUsage usage = world.usage;
  usage.liveAllocations = world.allocations.size();
  usage.liveMulticastObjects = nccl::countMulticastObjects();
  return usage;
}

const nccl::Api &startNccl(const NcclModel &model) {
  nccl::World &world = nccl::getWorld();
  std::scoped_lock lock(world.mutex);
  world.model = model;
  std::erase_if(world.cliques,
                [](auto &entry) { return entry.second.expired(); });
  if (world.cliques.empty())
    world.lastError.clear();
  static std::map<int, nccl::Api> tables;
  return tables.emplace(model.version, nccl::makeApi(model.version))
      .first->second;
}

} // namespace commfuse::runtime::doubles
