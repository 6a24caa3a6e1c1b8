//===- PeerMemory.cpp - The memory that a rank's peers reach --------------===//

#include "cuda/PeerMemory.h"

#include <cstdio>
#include <nlohmann/json.hpp>

namespace commfuse::runtime::cuda {

PeerMemory::PeerMemory(Gpu &gpu, const Platform &platform,
                       const RankSetup &setup,
                       const std::function<void()> &wait)
    : gpu(gpu), setup(setup) {
  WorkspaceLayout layout(setup.program.manifest, [&](const Op &op) {
    return !setup.emulatesPeers() && (op.prefersKernel || !platform.loadNccl);
  });
  if (layout.channels.empty())
    return;
  Workspaces workspaces;
  if (platform.loadNccl) {
    openWindow(platform.loadNccl(), layout, wait);
    workspaces = window->workspaces();
    layout = window->servedLayout();
  } else {
    workspaces = shareInProcess(platform, layout);
  }
  if (withoutPeers.empty()) {
    channels.emplace(gpu, setup, layout, workspaces);
    if (layout.scratch)
      scratchArena =
          workspaces.byRank.at(setup.bootstrap.rank) + *layout.scratch;
    if (window)
      withoutPeers = window->whyGroupsAreMissing();
  }
  announceFallbacks();
}

void PeerMemory::openWindow(const nccl::Api &api, const WorkspaceLayout &layout,
                            const std::function<void()> &wait) {
  // Asking in vain for multicast can spoil a communicator, so the second try
  // has a new one.
  if (!layout.multicastGroups.empty()) {
    withoutMulticast =
        window.emplace(gpu, api, setup, layout, /*wantsMulticast=*/true, wait)
            .obstacle();
    if (withoutMulticast.empty())
      return;
  }
  withoutPeers =
      window.emplace(gpu, api, setup, layout, /*wantsMulticast=*/false, wait)
          .obstacle();
  if (!withoutPeers.empty())
    withoutMulticast.clear();
}

Workspaces PeerMemory::shareInProcess(const Platform &platform,
                                      const WorkspaceLayout &layout) {
  struct Offer {
    pid_t process;
    int gpu;
    Address workspace;
  };
  ownWorkspace = gpu.allocate(layout.bytes);
  Workspaces workspaces;
  for (const Offer &offer :
       setup.bootstrap.allGather(Offer{getpid(), platform.gpu, ownWorkspace})) {
    if (offer.process != getpid())
      fail(platform.simulator ? "simulated" : "virtual",
           " ranks must be threads of one process");
    if (setup.options.shareGpu && offer.gpu != platform.gpu)
      fail("virtual ranks must all name the same GPU");
    workspaces.byRank.emplace(workspaces.byRank.size(), offer.workspace);
  }

  for (const Groups &groups : layout.multicastGroups) {
    if (!platform.createMulticast) {
      withoutMulticast = setup.options.shareGpu ? "the ranks share one GPU"
                                                : "the GPUs have no multicast";
      break;
    }
    std::vector<cu::DevicePtr> members;
    for (int rank : Membership(groups, setup.bootstrap.rank).members)
      members.push_back(workspaces.byRank.at(rank));
    cu::DevicePtr address;
    gpu.check(platform.createMulticast(&address, members, layout.bytes),
              "set up multicast");
    workspaces.multicast[groups] = address;
  }
  return workspaces;
}

void PeerMemory::announceFallbacks() const {
  for (const Op &op : setup.program.manifest.ops) {
    if (!op.isRequired)
      continue;
    if (op.prefersKernel && !find(op))
      fail(op.describe(), " was compiled to need peer memory, but ",
           withoutPeers);
    if (op.algorithm == Algorithm::Multimem && !withoutMulticast.empty())
      fail(op.describe(), " was compiled to need multicast, but ",
           withoutMulticast);
  }
  auto warn = [&](const char *consequence, const std::string &reason) {
    if (!reason.empty() && setup.bootstrap.rank == 0)
      std::fprintf(stderr, "commfuse: warning: %s (%s)\n", consequence,
                   reason.c_str());
  };
  warn(channels ? "NCCL carries the groups that span nodes"
                : "NCCL carries all communication",
       withoutPeers);
  warn("all-reduces run without multicast", withoutMulticast);
}

void PeerMemory::report(nlohmann::json &object) const {
  if (!withoutPeers.empty())
    object["fallback"] = withoutPeers;
  if (!withoutMulticast.empty())
    object["multicast_fallback"] = withoutMulticast;
}

void PeerMemory::close() {
  if (window)
    window->close();
}

} // namespace commfuse::runtime::cuda
