//===- Window.cpp - Peer memory from NCCL's symmetric windows -------------===//

#include "cuda/Window.h"

#include <numeric>
#include <random>

namespace commfuse::runtime::cuda {

Window::Window(const Gpu &gpu, const nccl::Api &api, const RankSetup &setup,
               const WorkspaceLayout &wanted, bool wantsMulticast,
               const std::function<void()> &wait)
    : gpu(gpu), api(api), bootstrap(setup.bootstrap), layout(wanted) {
  attempt([&] { checkVersion(wantsMulticast); });
  if (!firstObstacle.empty())
    return;
  Group world(bootstrap.size);
  std::iota(world.begin(), world.end(), 0);
  communicator.emplace(api, setup, Groups{world});

  probe(wantsMulticast);
  leaveOutDistantGroups(setup.program.manifest);
  size_t bytes = alignUp(layout.bytes, nccl::kWindowAlignment);
  attempt([&] {
    communicator->check(api.memAlloc(&memory, bytes), "allocate a window");
  });
  attemptSettled("register a window", [&] {
    return api.windowRegister(communicator->get(), memory, bytes, &window,
                              nccl::kWindowSymmetric);
  });
  attempt([&] {
    for (int peer : layout.peersOf(bootstrap.rank))
      peers.byRank[peer] = findPeer(peer);
  });
  if (wantsMulticast) {
    for (const Groups &groups : layout.multicastGroups) {
      // NCCL's multicast reaches a whole team, and finding it is collective.
      attempt([&] {
        if (int ranks = api.teamLsa(communicator->get()).ranks;
            std::cmp_not_equal(groups.front().size(), ranks))
          fail("NCCL's multicast reaches all ", ranks,
               " ranks of a node, and a group has ", groups.front().size());
      });
      attempt([&] { peers.multicast[groups] = findMulticast(); });
    }
  }
  shakeHands(wait);

  if (!firstObstacle.empty()) {
    communicator.reset();
    if (memory)
      api.memFree(memory);
  }
}

std::string Window::findObstacle(const std::function<void()> &step) {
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

void Window::attempt(const std::function<void()> &step) {
  if (firstObstacle.empty())
    firstObstacle = findObstacle(step);
}

void Window::attemptSettled(std::string_view action,
                            const std::function<nccl::Result()> &call) {
  attempt([&] { communicator->check(call(), action); });
  attempt([&] { communicator->settle(action); });
}

void Window::checkVersion(bool wantsMulticast) const {
  int version = 0;
  api.getVersion(&version);
  bool hasGetters = api.commQueryProperties && api.getPeerDevicePointer;
  // The structs that stand in for the getters are known for 2.28 only.
  bool hasKnownStructs = version >= nccl::makeVersion(2, 28, 0) &&
                         version < nccl::makeVersion(2, 29, 0) &&
                         api.devCommCreate;
  if (!api.windowRegister || !api.teamLsa || !(hasGetters || hasKnownStructs))
    fail("NCCL ", version / 10000, ".", version / 100 % 100, ".", version % 100,
         " gives no pointers into windows, unlike 2.28 and those from 2.29.2");
  if (wantsMulticast && !(hasGetters ? api.getMulticastPointer != nullptr
                                     : version == nccl::DeviceComm::kVersion))
    fail("multicast pointers need NCCL 2.28.9, or 2.29.2 or later");
}

/// Registration itself succeeds even where windows do not work.
void Window::probe(bool wantsMulticast) {
  // Both branches take the same steps, in case the ranks' versions differ.
  nccl::Properties properties;
  attemptSettled(
      wantsMulticast ? "use multicast" : "use symmetric memory", [&] {
        if (api.getPeerDevicePointer)
          return api.commQueryProperties(communicator->get(), &properties);
        requirements.multicast = wantsMulticast;
        properties.deviceApiSupport = properties.multimemSupport = true;
        return api.devCommCreate(communicator->get(), &requirements,
                                 &deviceCommunicator.emplace());
      });
  attempt([&] {
    if (!properties.deviceApiSupport)
      fail("NCCL has no symmetric memory on these GPUs");
    if (wantsMulticast && !properties.multimemSupport)
      fail("NCCL has no multicast on these GPUs");
  });
}

void Window::checkInTeam(int peer) const {
  nccl::Team team = api.teamLsa(communicator->get());
  if (int place = team.rank + peer - bootstrap.rank;
      place < 0 || place >= team.ranks)
    fail("no peer access to rank ", peer);
}

void Window::leaveOutDistantGroups(const Manifest &manifest) {
  if (!firstObstacle.empty())
    return;
  std::map<Groups, std::string> gaps;
  for (const auto &[key, place] : layout.channels) {
    if (gaps.contains(key.groups))
      continue;
    Membership group(key.groups, bootstrap.rank);
    std::string gap = gaps[key.groups] = findObstacle([&] {
      for (int peer : group.members)
        checkInTeam(peer);
    });
    if (firstGap.empty())
      firstGap = gap;
  }
  layout = WorkspaceLayout(manifest, [&](const Op &op) {
    return layout.ops.contains(op.index) && gaps.at(op.groups).empty();
  });
  if (layout.channels.empty())
    firstObstacle = firstGap;
}

Address Window::findPeer(int peer) const {
  if (!window)
    fail("NCCL returned no window");
  if (!api.getPeerDevicePointer) {
    auto header = gpu.download<nccl::WindowHeader>(toAddress(window));
    Address steps = header.teamRank + peer - header.worldRank;
    return header.base + (steps * header.stride << 32);
  }
  void *pointer = nullptr;
  communicator->check(api.getPeerDevicePointer(window, 0, peer, &pointer),
                      "find a peer's window");
  if (!pointer)
    fail("no peer access to rank ", peer);
  return toAddress(pointer);
}

Address Window::findMulticast() const {
  void *pointer = nullptr;
  if (!deviceCommunicator)
    communicator->check(api.getMulticastPointer(window, 0, &pointer),
                        "find a window's multicast address");
  else if (Address base = deviceCommunicator->multicastBase)
    return base +
           gpu.download<nccl::WindowHeader>(toAddress(window)).multicastOffset *
               nccl::kWindowAlignment;
  if (!pointer)
    fail("NCCL returned no multicast address");
  return toAddress(pointer);
}

/// Reads through every pointer before any kernel writes through it.
void Window::shakeHands(const std::function<void()> &wait) {
  constexpr size_t kOffset = WorkspaceLayout::kHandshakeOffset;
  std::random_device random;
  uint64_t token = std::uniform_int_distribution<uint64_t>()(random);
  attempt([&] {
    gpu.upload(toAddress(memory) + kOffset, &token, sizeof(token));
    wait();
  });
  std::vector<uint64_t> tokens = bootstrap.allGather(token);
  attempt([&] {
    for (auto [peer, workspace] : peers.byRank)
      if (gpu.download<uint64_t>(workspace + kOffset) != tokens[peer])
        fail("NCCL's pointer to rank ", peer, " leads elsewhere");
  });
}

void Window::close() {
  if (!communicator)
    return;
  auto release = [&](nccl::Result result) {
    communicator->check(result, "release a window");
    bootstrap.barrier();
    communicator->settle("release a window");
  };
  release(api.windowDeregister(communicator->get(), window));
  release(deviceCommunicator
              ? api.devCommDestroy(communicator->get(), &*deviceCommunicator)
              : nccl::Result::Success);
  communicator->close();
  api.memFree(memory);
}

} // namespace commfuse::runtime::cuda
