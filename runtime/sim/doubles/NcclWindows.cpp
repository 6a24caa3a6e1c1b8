//===- NcclWindows.cpp - Windows of the NCCL double -----------------------===//
//
// As in NCCL, each rank maps the members' memory side by side, at an offset
// that it chooses alone. The memory lives for as long as any rank maps it.
//
//===----------------------------------------------------------------------===//

#include "core/Sizes.h"
#include "sim/doubles/NcclState.h"

#include <numeric>

namespace commfuse::runtime::nccl {

using enum Result;

static int nodeOf(int gpu) {
  int perNode = getWorld().model.ranksPerNode;
  return perNode == 0 ? 0 : gpu / perNode;
}

/// The greatest size that divides every run of ranks on one node.
static int findTeamSize(const Clique &clique) {
  int size = 0, run = 0, node = -1;
  for (auto [rank, gpu] : clique.gpus) {
    if (std::exchange(node, nodeOf(gpu)) != nodeOf(gpu))
      size = std::gcd(size, std::exchange(run, 0));
    ++run;
  }
  return std::gcd(size, run);
}

Team findTeam(Comm comm) {
  int ranks = findTeamSize(*comm->clique);
  return {ranks, comm->rank % ranks, 1};
}

int countMulticastObjects() {
  int count = 0;
  for (const auto &[id, weakClique] : getWorld().cliques)
    if (std::shared_ptr<Clique> clique = weakClique.lock())
      count += (getWorld().model.multicast && findTeamSize(*clique) > 1) +
               clique->hasMulticastObject;
  return count;
}

void unmap(Comm comm, Window window) {
  for (cu::DevicePtr address : comm->windows.at(window).addresses)
    sim::getDriver().memFree(address);
  sim::getDriver().memFree(toAddress(window));
  comm->windows.erase(window);
  --getWorld().usage.liveWindows;
}

namespace {

constexpr Address kMemberStride = Address{1} << 32;

bool hasGetters() { return getWorld().model.version >= makeVersion(2, 29, 2); }

bool areApart(Comm comm, int first, int second) {
  auto apart = getWorld().model.withoutPeerAccess;
  std::pair gpus(comm->clique->gpus.at(first), comm->clique->gpus.at(second));
  return apart == gpus || apart == std::pair(gpus.second, gpus.first);
}

/// NCCL wants one node, with peer access between all of the communicator's
/// GPUs. The double of 2.29 lets just the two ranks find out, which is harder
/// on the caller.
bool isSymmetric(Comm comm) {
  for (int first = 0; first < comm->size() && !hasGetters(); ++first)
    for (int second = 0; second < first; ++second)
      if (areApart(comm, first, second))
        return false;
  return getWorld().model.symmetricMemory &&
         findTeam(comm).ranks == comm->size();
}

Result memAlloc(void **memory, size_t bytes) {
  return atSurface(nullptr, [&] {
    cu::DevicePtr address;
    require(sim::getDriver().memAlloc(&address, bytes) == cu::Result::Success,
            UnhandledCudaError, "out of memory");
    getWorld().allocations[address] = bytes;
    *memory = toPointer(address);
    return Success;
  });
}

Result memFree(void *memory) {
  return atSurface(nullptr, [&] {
    require(getWorld().allocations.erase(toAddress(memory)), InvalidArgument,
            "the memory is not from memAlloc");
    sim::getDriver().memFree(toAddress(memory));
    return Success;
  });
}

/// Each rank takes the first gap between the windows that it still has.
size_t findOffset(Comm comm, size_t bytes) {
  std::map<size_t, size_t> taken;
  for (const auto &[window, mapped] : comm->windows)
    taken[mapped.offset] = mapped.bytes;
  size_t offset = 0;
  for (auto [start, length] : taken)
    if (offset + bytes > start)
      offset = start + alignUp(length, kWindowAlignment);
  return offset;
}

/// Stands for the window's memory on all members.
Address bindMulticast(Comm comm, OpaqueComm::Mapped &mapped) {
  cu::DevicePtr address;
  require(!getWorld().model.failsToBindMulticast &&
              sim::createMulticast(
                  &address, std::span(mapped.addresses).first(comm->size()),
                  mapped.bytes) == cu::Result::Success,
          UnhandledCudaError, "cannot bind memory for multicast");
  comm->clique->hasMulticastObject = true;
  return mapped.addresses.emplace_back(address);
}

/// The header lives in device memory, as NCCL's does.
Window createWindow(Comm comm, const Meeting &meeting, size_t offset,
                    size_t bytes) {
  require(!getWorld().model.failsToRegister, UnhandledCudaError,
          "cannot map a peer's memory");
  if (!comm->flatBase)
    comm->flatBase =
        std::exchange(getWorld().nextFlatBase,
                      getWorld().nextFlatBase + comm->size() * kMemberStride);
  OpaqueComm::Mapped mapped{offset, bytes};
  for (int member = 0; member < comm->size(); ++member) {
    int owner = (member + getWorld().model.misleadingWindows) % comm->size();
    mapped.addresses.push_back(comm->flatBase + member * kMemberStride +
                               offset);
    require(sim::mapAt(mapped.addresses.back(),
                       meeting.arrivals.at(owner).input) == cu::Result::Success,
            UnhandledCudaError, "cannot map a peer's memory");
  }
  WindowHeader header{0, mapped.addresses.front(), comm->rank, comm->rank,
                      static_cast<uint32_t>(kMemberStride >> 32)};
  if (comm->multicastBase)
    header.multicastOffset =
        (bindMulticast(comm, mapped) - comm->multicastBase) / kWindowAlignment;
  // From 2.29, the layout is none of the caller's business.
  if (hasGetters())
    header = {};
  const cu::Driver &driver = sim::getDriver();
  cu::DevicePtr address;
  cu::Stream stream = nullptr;
  require(driver.memAlloc(&address, sizeof(header)) == cu::Result::Success &&
              driver.streamCreate(&stream, cu::kStreamNonBlocking) ==
                  cu::Result::Success,
          UnhandledCudaError, "cannot create a window");
  driver.memcpyHtoDAsync(address, &header, sizeof(header), stream);
  driver.streamQuery(stream);
  driver.streamDestroy(stream);
  Window window = toPointer<OpaqueWindow>(address);
  comm->windows[window] = mapped;
  ++getWorld().usage.liveWindows;
  return window;
}

Result windowRegister(Comm comm, void *memory, size_t bytes, Window *window,
                      int flags) {
  return atSurfaceUntilDone(comm, [&] {
    requireReady(comm);
    auto allocation = getWorld().allocations.find(toAddress(memory));
    require(allocation != getWorld().allocations.end() &&
                bytes <= allocation->second,
            InvalidArgument, "a window's memory must come from memAlloc");
    // As in NCCL 2.28.9, this is no error, and no handle is written.
    if (!isSymmetric(comm))
      return Success;
    if (flags & kWindowSymmetric)
      comm->clique->hasMulticastObject |= getWorld().model.multicast;
    size_t whole = allocation->second, offset = findOffset(comm, whole);
    return beginOnHost(
        comm, concat("a window of ", whole, " bytes at offset ", offset),
        [=](const Meeting &meeting) {
          *window = createWindow(comm, meeting, offset, whole);
        },
        toAddress(memory));
  });
}

Result windowDeregister(Comm comm, Window window) {
  return atSurface(nullptr, [&] {
    require(comm && comm->windows.contains(window), InvalidArgument,
            "no such window");
    unmap(comm, window);
    return Success;
  });
}

Result devCommCreate(Comm comm, const DeviceRequirements *requirements,
                     DeviceComm *created) {
  return atSurfaceUntilDone(comm, [&] {
    requireReady(comm);
    require(!hasGetters(), InvalidUsage,
            "from 2.29, the requirements carry a version");
    // NCCL refuses this before it has done anything.
    if (!isSymmetric(comm) && comm->isBlocking) {
      getWorld().lastError = "the communicator has no symmetric memory";
      return InvalidUsage;
    }
    require(isSymmetric(comm), InvalidUsage,
            "the communicator has no symmetric memory");
    auto finish = [=, multicast = requirements->multicast](const Meeting &) {
      if (!multicast)
        return;
      // This comes late, and the communicator keeps it as its state.
      if (!getWorld().model.multicast)
        throw Refusal{comm->state = InvalidArgument, "there is no multicast"};
      // Windows lie at offsets from here, so it must precede their addresses.
      cu::DevicePtr earlier = 0;
      sim::getDriver().memAlloc(&earlier, 1);
      sim::getDriver().memFree(earlier);
      created->multicastBase = comm->multicastBase =
          earlier - earlier % kWindowAlignment;
      comm->clique->hasMulticastObject = true;
    };
    return beginOnHost(comm, "a device communicator", finish);
  });
}

Result devCommDestroy(Comm comm, const DeviceComm *) {
  return atSurface(comm, [&] {
    requireReady(comm);
    return Success;
  });
}

Team teamLsa(Comm comm) {
  std::scoped_lock lock(getWorld().mutex);
  return findTeam(comm);
}

Result commQueryProperties(Comm comm, Properties *properties) {
  return atSurface(comm, [&] {
    requireReady(comm);
    require(properties->magic == kMagic, InvalidUsage,
            "the properties are not initialised");
    properties->rank = comm->rank;
    properties->ranks = comm->size();
    properties->deviceApiSupport = isSymmetric(comm);
    properties->multimemSupport = getWorld().model.multicast;
    return Success;
  });
}

Comm findOwner(Window window) {
  for (const auto &[id, weakClique] : getWorld().cliques)
    if (std::shared_ptr<Clique> clique = weakClique.lock())
      for (Comm member : clique->members)
        if (member && member->windows.contains(window))
          return member;
  throw Refusal{InvalidArgument, "no such window"};
}

Result getPeerDevicePointer(Window window, size_t offset, int peer,
                            void **pointer) {
  return atSurface(nullptr, [&] {
    Comm comm = findOwner(window);
    require(peer >= 0 && peer < comm->size(), InvalidArgument, "no such peer");
    *pointer = areApart(comm, comm->rank, peer)
                   ? nullptr
                   : toPointer(comm->windows[window].addresses[peer] + offset);
    return Success;
  });
}

Result getMulticastPointer(Window window, size_t offset, void **pointer) {
  return atSurface(nullptr, [&] {
    Comm comm = findOwner(window);
    *pointer =
        getWorld().model.multicast
            ? toPointer(bindMulticast(comm, comm->windows[window]) + offset)
            : nullptr;
    return Success;
  });
}

} // namespace

void addWindows(Api &api, int version) {
  if (version < makeVersion(2, 28, 0))
    return;
  api.memAlloc = memAlloc;
  api.memFree = memFree;
  api.windowRegister = windowRegister;
  api.windowDeregister = windowDeregister;
  api.devCommCreate = devCommCreate;
  api.devCommDestroy = devCommDestroy;
  api.teamLsa = teamLsa;
  if (version < makeVersion(2, 29, 2))
    return;
  api.commQueryProperties = commQueryProperties;
  api.getPeerDevicePointer = getPeerDevicePointer;
  api.getMulticastPointer = getMulticastPointer;
}

} // namespace commfuse::runtime::nccl
