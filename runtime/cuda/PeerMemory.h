//===- PeerMemory.h - The memory that a rank's peers reach ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_PEERMEMORY_H
#define COMMFUSE_RUNTIME_CUDA_PEERMEMORY_H

#include "cuda/Platform.h"
#include "cuda/Window.h"

namespace commfuse::runtime::cuda {

/// Finds out, with all ranks agreeing, which ops can have channels and
/// multicast, and sets those up.
class PeerMemory {
public:
  /// Collective. `wait` must wait for the rank's stream.
  PeerMemory(Gpu &gpu, const Platform &platform, const RankSetup &setup,
             const std::function<void()> &wait);

  /// Null if the op has no channel.
  const Channel *find(const Op &op) const {
    return channels ? channels->find(op) : nullptr;
  }
  /// Zero if the scratch arena can lie anywhere.
  Address scratch() const { return scratchArena; }

  /// Throws if a kernel has timed out. The stream must be idle.
  void checkFailure() const {
    if (channels)
      channels->checkFailure();
  }

  void report(nlohmann::json &object) const;
  /// Collective.
  void close();
  /// Leaves the memory in place, as peers may still write it.
  void abandon() { gpu.disown(ownWorkspace); }

private:
  Workspaces shareInProcess(const Platform &platform,
                            const WorkspaceLayout &layout);
  void openWindow(const nccl::Api &api, const WorkspaceLayout &layout,
                  const std::function<void()> &wait);
  void announceFallbacks() const;

  Gpu &gpu;
  RankSetup setup;
  std::optional<Window> window;
  /// Set if the workspace is no window.
  Address ownWorkspace = 0;
  Address scratchArena = 0;
  std::optional<Channels> channels;
  /// Why these are missing, if an op wants them.
  std::string withoutPeers, withoutMulticast;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_PEERMEMORY_H
