//===- NcclDouble.cpp - Communicators of the NCCL double ------------------===//

#include "sim/doubles/NcclState.h"

#include <cstring>

namespace commfuse::runtime::nccl {

using enum Result;

World &getWorld() {
  static World world;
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
  return comm->state = InProgress;
}

Result beginOnHost(Comm comm, std::string signature,
                   std::function<void()> finish) {
  std::shared_ptr<Meeting> meeting = attend({comm, std::move(signature)});
  return begin(comm, [=] {
    if (meeting->isComplete())
      finish();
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
  return atSurface(nullptr, [&] {
    require(rank >= 0 && rank < ranks, InvalidArgument, "no such rank");
    require(config && config->magic == kMagic, InvalidArgument,
            "the configuration is not initialised");
    require(config->blocking == 0, InvalidUsage,
            "a blocking communicator cannot be aborted safely");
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
    *created = clique->members[rank] = new OpaqueComm{clique, rank, gpu};
    return beginOnHost(*created, "init");
  });
}

Result commGetAsyncError(Comm comm, Result *state) {
  if (!comm)
    return InvalidArgument;
  *state = atSurface(comm, [&] {
    if (comm->state == InProgress && --comm->pollsLeft <= 0 && comm->advance())
      comm->state = Success;
    return comm->state;
  });
  return Success;
}

Result commFinalize(Comm comm) {
  return atSurface(comm, [&] {
    requireReady(comm);
    comm->finalized = true;
    return beginOnHost(comm, "finalize");
  });
}

Result leave(Comm comm) {
  for (auto [window, offset] : comm->windows)
    sim::getDriver().memFree(toAddress(window));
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

const nccl::Api &startNccl(const NcclModel &model) {
  nccl::World &world = nccl::getWorld();
  std::scoped_lock lock(world.mutex);
  world.model = model;
  std::erase_if(world.cliques,
                [](auto &entry) { return entry.second.expired(); });
  if (world.cliques.empty()) {
    world.lastError.clear();
    // Earlier runs may have used only some of the GPUs.
    for (auto [gpu, offset] : std::exchange(world.nextOffset, {}))
      world.firstOffset = std::max(world.firstOffset, offset);
  }
  static std::map<int, nccl::Api> tables;
  return tables.emplace(model.version, nccl::makeApi(model.version))
      .first->second;
}

} // namespace commfuse::runtime::doubles
