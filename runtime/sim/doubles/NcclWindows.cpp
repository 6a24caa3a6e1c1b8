//===- NcclWindows.cpp - Windows of the NCCL double -----------------------===//
//
// The double cannot map memory twice. So memAlloc places it where a window
// would map it: at one offset into a range of addresses per GPU.
//
//===----------------------------------------------------------------------===//

#include "core/Sizes.h"
#include "sim/doubles/NcclState.h"

namespace commfuse::runtime::nccl {

using enum Result;

namespace {

constexpr Address kGpuStride = Address{16} << 32;

Address placeOf(int gpu, size_t offset) {
  return sim::kPlacedAddresses + gpu * kGpuStride + offset;
}

bool hasGetters() { return getWorld().model.version >= makeVersion(2, 29, 2); }

/// NCCL wants peer access between all GPUs of a node. The double of 2.29 lets
/// just the two ranks find out, which is harder on the caller.
bool isSymmetric() {
  const doubles::NcclModel &model = getWorld().model;
  return model.symmetricMemory && (!model.withoutPeerAccess || hasGetters());
}

Team findTeam(Comm comm) {
  int perNode = getWorld().model.ranksPerNode;
  int ranks = perNode == 0 ? comm->size() : perNode;
  return {ranks, comm->rank % ranks, 1};
}

Address findTeamBase(Comm comm, size_t offset) {
  int first = comm->rank - findTeam(comm).rank;
  if (!getWorld().model.misleadingWindows)
    return placeOf(first, offset);
  return placeOf(first + 1, offset);
}

Result memAlloc(void **memory, size_t bytes) {
  return atSurface(nullptr, [&] {
    int gpu = sim::currentGpu();
    require(gpu >= 0, UnhandledCudaError, "no context is current");
    size_t &offset = getWorld()
                         .nextOffset.try_emplace(gpu, getWorld().firstOffset)
                         .first->second;
    Address address = placeOf(gpu, offset);
    require(bytes <= kGpuStride - offset &&
                sim::allocateAt(address, bytes) == cu::Result::Success,
            UnhandledCudaError, "out of memory");
    // The gap lets the simulator catch accesses beyond the end.
    offset += alignUp(bytes, kWindowAlignment) + kWindowAlignment;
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

/// Stands for the memory at `offset` on all of the team.
Address createMulticast(Comm comm, size_t offset) {
  Team team = findTeam(comm);
  std::vector<cu::DevicePtr> members;
  for (int place = 0; place < team.ranks; ++place)
    members.push_back(placeOf(comm->rank - team.rank + place, offset));
  cu::DevicePtr address;
  size_t bytes = getWorld().allocations.at(placeOf(comm->gpu, offset));
  require(sim::createMulticast(&address, members, bytes) ==
                  cu::Result::Success &&
              address % kWindowAlignment == 0,
          UnhandledCudaError, "cannot bind memory for multicast");
  return address;
}

/// The header lives in device memory, as NCCL's does.
Window createWindow(Comm comm, size_t offset) {
  WindowHeader header{0, findTeamBase(comm, offset), findTeam(comm).rank,
                      comm->rank, static_cast<uint32_t>(kGpuStride >> 32)};
  if (comm->multicastBase)
    header.multicastOffset =
        (createMulticast(comm, offset) - comm->multicastBase) /
        kWindowAlignment;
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
  comm->windows[window] = offset;
  return window;
}

Result windowRegister(Comm comm, void *memory, size_t bytes, Window *window,
                      int flags) {
  return atSurface(comm, [&] {
    requireReady(comm);
    auto allocation = getWorld().allocations.find(toAddress(memory));
    require(allocation != getWorld().allocations.end() &&
                bytes <= allocation->second,
            InvalidArgument, "a window's memory must come from memAlloc");
    require(flags == kWindowSymmetric && comm->rank == comm->gpu,
            InvalidArgument,
            "the double has symmetric windows only, with rank r on GPU r");
    // As in NCCL 2.28.9, this is no error, and no handle is written.
    if (!isSymmetric())
      return Success;
    size_t offset = toAddress(memory) - placeOf(comm->gpu, 0);
    return beginOnHost(
        comm, concat("a window of ", bytes, " bytes at offset ", offset),
        [=] { *window = createWindow(comm, offset); });
  });
}

Result windowDeregister(Comm comm, Window window) {
  return atSurface(comm, [&] {
    requireReady(comm);
    require(comm->windows.erase(window), InvalidArgument, "no such window");
    sim::getDriver().memFree(toAddress(window));
    return Success;
  });
}

Result devCommCreate(Comm comm, const DeviceRequirements *requirements,
                     DeviceComm *created) {
  return atSurface(comm, [&] {
    requireReady(comm);
    require(!hasGetters(), InvalidUsage,
            "from 2.29, the requirements carry a version");
    require(isSymmetric(), InvalidUsage,
            "the communicator has no symmetric memory");
    return beginOnHost(comm, "a device communicator",
                       [=, multicast = requirements->multicast] {
                         if (!multicast)
                           return;
                         // This comes late, and the communicator keeps it as
                         // its state.
                         if (!getWorld().model.multicast)
                           throw Refusal{comm->state = InvalidArgument,
                                         "there is no multicast"};
                         // Windows lie at offsets from here, so it must precede
                         // their addresses.
                         cu::DevicePtr earlier = 0;
                         sim::getDriver().memAlloc(&earlier, 1);
                         sim::getDriver().memFree(earlier);
                         created->multicastBase = comm->multicastBase =
                             earlier - earlier % kWindowAlignment;
                       });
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
    properties->deviceApiSupport = isSymmetric();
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
    Team team = findTeam(comm);
    int place = team.rank + peer - comm->rank;
    auto apart = getWorld().model.withoutPeerAccess;
    bool reachable = place >= 0 && place < team.ranks &&
                     apart != std::pair(comm->rank, peer) &&
                     apart != std::pair(peer, comm->rank);
    Address base = findTeamBase(comm, comm->windows[window]);
    *pointer =
        reachable ? toPointer(base + place * kGpuStride + offset) : nullptr;
    return Success;
  });
}

Result getMulticastPointer(Window window, size_t offset, void **pointer) {
  return atSurface(nullptr, [&] {
    Comm comm = findOwner(window);
    *pointer =
        getWorld().model.multicast
            ? toPointer(createMulticast(comm, comm->windows[window]) + offset)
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
