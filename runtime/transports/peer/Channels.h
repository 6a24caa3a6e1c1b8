//===- Channels.h - Channels in the memory of a group's GPUs ----*- C++ -*-===//
//
// ProgramAbi.h defines the protocol. The host's part is to lay channels out, to
// initialise them, and to enqueue the copies of step 2.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_PEER_CHANNELS_H
#define COMMFUSE_RUNTIME_TRANSPORTS_PEER_CHANNELS_H

#include "devices/cuda/Alarm.h"

namespace commfuse::runtime::cuda {

struct ChannelKey {
  static ChannelKey of(const Op &op, const schema::Channel &channel) {
    return {op.groups, channel.name, channel.holdsEpochs};
  }
  auto operator<=>(const ChannelKey &) const = default;

  Groups groups;
  std::string name;
  bool holdsEpochs;
};

/// What programs need of the memory that peers reach.
struct PeerNeeds {
  void include(const Op &op, const schema::Channel &channel);
  void include(const PeerNeeds &other);
  bool operator==(const PeerNeeds &) const = default;

  std::map<ChannelKey, size_t> dataBytes;
  /// The groups of the ops that would use multicast.
  std::set<Groups> multicastGroups;
  /// Whether an op needs the scratch arena there.
  bool holdsScratch = false;
};

/// Where channels lie in that memory, which is alike on all ranks.
struct PeerLayout {
  static constexpr size_t kFailureOffset = 0;
  /// A word that the ranks use to test their pointers to each other.
  static constexpr size_t kHandshakeOffset = 8;

  struct Place {
    size_t control = 0, data = 0, dataBytes = 0;
  };

  explicit PeerLayout(const PeerNeeds &needs, size_t scratchBytes = 0);

  std::map<ChannelKey, Place> channels;
  /// Where the scratch arena lies, if it does.
  std::optional<size_t> scratch;
  size_t bytes = 0;
};

/// The memory of a group's members, as one of them addresses it.
struct PeerAddresses {
  std::vector<Address> members;
  /// Of all at once. Zero without multicast.
  Address multicast = 0;
  /// If so, what this member signals to the one k places before it comes back
  /// as the signal of the one k places after it. All members act alike, so that
  /// is when the real one would come.
  bool areEmulated = false;
};

/// A handle. Peers may use the channel once this rank's stream has been idle.
class Channel {
public:
  Channel(const Gpu &gpu, Allocations &memory, const ContextSetup &setup,
          const Alarm &alarm, const ChannelKey &key, PeerLayout::Place place,
          const PeerAddresses &peers, Address scratchBase);

  /// Precedes the steps of each op on this channel.
  void beginEpoch() const;
  Address inbox(size_t member, size_t stride) const {
    return ownData() + member * stride;
  }
  Address outbox(size_t member, size_t stride) const {
    return host.members[member].data + index() * stride;
  }
  /// After the stream's earlier work.
  void signal(size_t member, cu::Stream stream) const;
  /// Whether that is a small copy, which CUDA may run as a kernel.
  bool signalsByCopy() const { return !epoch; }

  size_t index() const { return host.index; }
  /// The member whose part an emulated `member` plays for this one.
  size_t mirror(size_t member) const {
    return (2 * index() + host.size - member) % host.size;
  }
  Address view() const { return onGpu; }
  Address ownData() const { return host.members[host.index].data; }
  Address ownControl() const { return host.members[host.index].control; }

private:
  const Gpu *gpu;
  abi::ChannelView host{};
  Address onGpu;
  /// Of the latest op. Once a graph has one, only the GPU knows.
  mutable std::optional<uint32_t> epoch;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_PEER_CHANNELS_H
