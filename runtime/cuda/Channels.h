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
/// share a channel if they have the same groups and the same kind of kernel.
struct WorkspaceLayout {
  static constexpr size_t kFailureOffset = 0;
  /// A word that the ranks use to test their pointers to each other.
  static constexpr size_t kHandshakeOffset = 8;

  struct Key {
    Groups groups;
    /// One of the fused kinds, or else AllGather.
    OpKind family;
    std::string name;

    auto operator<=>(const Key &) const = default;
  };
  struct Place {
    size_t control = 0, data = 0, dataBytes = 0;
  };

  /// Has channels for the communicating ops that `wanted` accepts.
  WorkspaceLayout(const Manifest &manifest,
                  const std::function<bool(const Op &)> &wanted);

  static Key keyOf(const Op &op) {
    return {op.groups, op.isFused() ? op.kind : OpKind::AllGather, op.channel};
  }

  /// The ranks that share a channel with `rank`, itself included.
  std::set<int> peersOf(int rank) const;

  std::map<Key, Place> channels;
  /// Those that have a channel, by index.
  std::set<int> ops;
  /// The groups of the ops that would use multicast.
  std::set<Groups> multicastGroups;
  /// Where the scratch arena lies, if an op needs it in the workspace.
  std::optional<size_t> scratch;
  size_t bytes = 0;
};

/// The workspaces as one rank addresses them.
struct Workspaces {
  std::map<int, Address> byRank;
  /// Of all members of this rank's group at once. Empty without multicast.
  std::map<Groups, Address> multicast;
};

class Channel {
public:
  Channel(Gpu &gpu, const RankSetup &setup, const WorkspaceLayout::Key &key,
          WorkspaceLayout::Place place, const Workspaces &workspaces);

  /// Step 2 of an all-gather, by copy engine.
  void send(const OpCall &call, Address input, cu::Stream stream) const;

  bool hasMulticast() const { return host.multicastData != 0; }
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
           const Workspaces &workspaces);

  /// Null if the op has no channel.
  const Channel *find(const Op &op) const;

  /// Throws if a kernel has timed out. The stream must be idle.
  void checkFailure() const;

private:
  const Gpu &gpu;
  RankSetup setup;
  Address failure;
  std::set<int> ops;
  std::map<WorkspaceLayout::Key, Channel> channels;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_CHANNELS_H
