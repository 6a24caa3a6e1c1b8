//===- Window.h - Peer memory from NCCL's symmetric windows -----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_WINDOW_H
#define COMMFUSE_RUNTIME_CUDA_WINDOW_H

#include "cuda/Channels.h"
#include "cuda/Communicator.h"

namespace commfuse::runtime::cuda {

/// One workspace on every rank, mapped into its peers. It has a communicator of
/// its own, because a failed probe may leave that unusable.
class Window {
public:
  /// Collective. `wait` must wait for the rank's stream. If multicast is wanted
  /// and missing, there is no window at all.
  Window(const Gpu &gpu, const nccl::Api &api, const RankSetup &setup,
         const WorkspaceLayout &wanted, bool wantsMulticast,
         const std::function<void()> &wait);
  Window(const Window &) = delete;

  /// Why there is no window, the same on all ranks. Empty if there is one.
  const std::string &obstacle() const { return firstObstacle; }
  const Workspaces &workspaces() const { return peers; }
  /// Lacks the groups that reach beyond a node, and the second says why.
  const WorkspaceLayout &servedLayout() const { return layout; }
  const std::string &whyGroupsAreMissing() const { return firstGap; }

  /// Collective. Without it the memory stays, as peers might still write it.
  void close();

private:
  /// Collective. Why `step` has failed on the first rank where it has.
  std::string findObstacle(const std::function<void()> &step);
  /// Collective. Runs `step` unless an earlier one has failed on any rank.
  void attempt(const std::function<void()> &step);
  void attemptSettled(std::string_view action,
                      const std::function<nccl::Result()> &call);
  void checkVersion(bool wantsMulticast) const;
  void probe(bool wantsMulticast);
  void leaveOutDistantGroups(const Manifest &manifest);
  void checkInTeam(int peer) const;
  Address findMulticast() const;
  Address findPeer(int peer) const;
  void shakeHands(const std::function<void()> &wait);

  const Gpu &gpu;
  const nccl::Api &api;
  Bootstrap &bootstrap;
  WorkspaceLayout layout;
  std::optional<Communicator> communicator;
  /// Only 2.28 needs these.
  nccl::DeviceRequirements requirements;
  std::optional<nccl::DeviceComm> deviceCommunicator;
  void *memory = nullptr;
  nccl::Window window = nullptr;
  Workspaces peers;
  std::string firstObstacle, firstGap;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_WINDOW_H
