//===- PeerAccess.cpp - Which groups reach each other's memory ------------===//

#include "transports/peer/PeerAccess.h"

namespace commfuse::runtime::cuda {
namespace {

int getVersion(const nccl::Api &api) {
  int version = 0;
  api.getVersion(&version);
  return version;
}

void checkVersion(const nccl::Api &api) {
  int version = getVersion(api);
  bool hasGetters = api.commQueryProperties && api.getPeerDevicePointer;
  // The structs that stand in for the getters are known for 2.28 only.
  bool hasKnownStructs = version >= nccl::makeVersion(2, 28, 0) &&
                         version < nccl::makeVersion(2, 29, 0) &&
                         api.devCommCreate;
  if (!api.windowRegister || !api.teamLsa || !(hasGetters || hasKnownStructs))
    fail("NCCL ", version / 10000, ".", version / 100 % 100, ".", version % 100,
         " gives no pointers into windows, unlike 2.28 and those from 2.29.2");
}

nccl::Properties getProperties(const Communicator &communicator) {
  nccl::Properties properties;
  communicator.check(
      communicator.api.commQueryProperties(communicator.get(), &properties),
      "describe a communicator");
  return properties;
}

/// The only probe that NCCL 2.28 has, since registration succeeds even where
/// windows do not work. Returns the multicast base, which outlives the probe.
Address tryDeviceCommunicator(Communicator &communicator, bool multicast) {
  auto created = communicator.runBounded<nccl::DeviceComm>(
      multicast ? "use multicast" : "use symmetric memory",
      [multicast](const nccl::Api &api, nccl::Comm comm,
                  nccl::DeviceComm *out) {
        nccl::DeviceRequirements requirements{.multicast = multicast};
        return api.devCommCreate(comm, &requirements, out);
      });
  communicator.check(
      communicator.api.devCommDestroy(communicator.get(), &created),
      "use symmetric memory");
  return created.multicastBase;
}

} // namespace

std::string findObstacle(Bootstrap &bootstrap,
                         const std::function<void()> &step) {
  std::array<char, 400> own{};
  try {
    step();
  } catch (const Error &error) {
    concat("rank ", bootstrap.rank, ": ", error.what())
        .copy(own.data(), own.size() - 1);
  }
  for (const auto &reason : bootstrap.allGather(own))
    if (reason.front() != 0)
      return reason.data();
  return "";
}

void PeerAccess::probe(const Groups &groups, bool wantsMulticast) {
  if (!known.contains(groups))
    known[groups] = {.withoutPeers = probePeers(groups)};
  Reach &reach = known[groups];
  if (wantsMulticast && reach.withoutPeers.empty() &&
      !std::exchange(reach.hasAskedForMulticast, true))
    reach.withoutMulticast = probeMulticast(groups, reach);
}

std::string PeerAccess::ask(const Groups &groups,
                            const std::function<void(Communicator &)> &step) {
  Communicator &communicator = communicators.get(groups);
  std::string obstacle =
      findObstacle(setup.bootstrap, [&] { step(communicator); });
  auto checkSound = [&] {
    if (!communicator.get())
      fail("aborted");
    communicator.checkHealth();
  };
  if (!obstacle.empty() && !findObstacle(setup.bootstrap, checkSound).empty())
    communicators.discard(groups, obstacle);
  return obstacle;
}

std::string PeerAccess::probePeers(const Groups &groups) {
  if (!platform.loadNccl)
    return "";
  const nccl::Api &api = platform.loadNccl();
  std::string obstacle =
      findObstacle(setup.bootstrap, [&] { checkVersion(api); });
  if (!obstacle.empty())
    return obstacle;
  // NCCL gives windows only to a communicator within a node, or with a network
  // that its own kernels drive.
  obstacle = ask(groups, [&](Communicator &communicator) {
    if (api.teamLsa(communicator.get()).ranks != communicator.group.size())
      fail("its group is not within one node");
  });
  if (!obstacle.empty())
    return obstacle;
  return ask(groups, [&](Communicator &communicator) {
    if (!api.getPeerDevicePointer)
      tryDeviceCommunicator(communicator, /*multicast=*/false);
    else if (!getProperties(communicator).deviceApiSupport)
      fail("NCCL has no symmetric memory on these GPUs");
  });
}

std::string PeerAccess::probeMulticast(const Groups &groups, Reach &reach) {
  if (!platform.loadNccl)
    return platform.createMulticast ? ""
           : setup.options.shareGpu ? "the ranks share one GPU"
                                    : "the GPUs have no multicast";
  const nccl::Api &api = platform.loadNccl();
  return ask(groups, [&](Communicator &communicator) {
    if (api.getMulticastPointer) {
      if (!getProperties(communicator).multimemSupport)
        fail("NCCL has no multicast on these GPUs");
    } else if (getVersion(api) == nccl::DeviceComm::kVersion) {
      reach.multicastBase =
          tryDeviceCommunicator(communicator, /*multicast=*/true);
    } else {
      fail("multicast pointers need NCCL 2.28.9, or 2.29.2 or later");
    }
  });
}

} // namespace commfuse::runtime::cuda
