//===- Channels.h - Channels in the memory of a group's GPUs ----*- C++ -*-===//
//
// ProgramAbi.h defines the protocol. The host's part is to lay channels out, to
// initialise them, and to enqueue the copies of step 2.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_CUDA_CHANNELS_H
#define COMMFUSE_RUNTIME_CUDA_CHANNELS_H

#include "core/Device.h"
#include "cuda/Gpu.h"

namespace commfuse::runtime::cuda {

/// Where channels lie in a rank's workspace, which is alike on all ranks. Ops
/// share a channel if they have the same groups and are of the same family.
struct WorkspaceLayout {
  static constexpr size_t kFailureOffset = 0;
  /// A word that the ranks use to test their pointers to each other.
  static constexpr size_t kHandshakeOffset = 8;

  using Key = std::pair<OpKind, Groups>;
  struct Place {
    size_t control = 0, data = 0;
  };

  /// Has channels for the communicating ops that `wanted` accepts.
  WorkspaceLayout(const Manifest &manifest,
                  const std::function<bool(const Op &)> &wanted);

  static Key keyOf(const Op &op) {
    return {op.isFused() ? op.kind : OpKind::AllGather, op.groups};
  }

  /// The ranks that share a channel with `rank`, itself included.
  std::set<int> peersOf(int rank) const;

  std::map<Key, Place> channels;
  size_t bytes = 0;
};

/// The address of each peer's workspace, by rank.
using PeerWorkspaces = std::map<int, Address>;

class Channel {
public:
  Channel(Gpu &gpu, const RankSetup &setup, const Groups &groups,
          WorkspaceLayout::Place place, const PeerWorkspaces &workspaces);

  /// Step 2, by copy engine. `input` holds one chunk for all members, or one
  /// for each if the op scatters.
  void send(const OpCall &call, Address input, cu::Stream stream) const;

  size_t index() const { return host.index; }
  Address view() const { return deviceView; }
  Address ownData() const { return host.members[host.index].data; }
  Address ownControl() const { return host.members[host.index].control; }

private:
  const Gpu &gpu;
  abi::ChannelView host{};
  Address deviceView;
};

class Channels {
public:
  /// Peers may use the channels once this rank's stream has been idle.
  Channels(Gpu &gpu, const RankSetup &setup, const WorkspaceLayout &layout,
           const PeerWorkspaces &workspaces);

  /// Null if the op has no channel.
  const Channel *find(const Op &op) const;

  /// Throws if a kernel has timed out. The stream must be idle.
  void checkFailure() const;

private:
  const Gpu &gpu;
  RankSetup setup;
  Address failure;
  std::map<WorkspaceLayout::Key, Channel> channels;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_CHANNELS_H
