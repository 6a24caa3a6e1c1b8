//===- Channels.cpp - Channels in the memory of a group's GPUs ------------===//

#include "transports/peer/Channels.h"

namespace commfuse::runtime::cuda {

static_assert(Layout::kAlignment % abi::kArenaAlignment == 0);

void PeerNeeds::include(const Op &op) {
  if (op.groupSize() > abi::kMaxChannelMembers)
    fail(op.describe(), " needs NCCL, because it has more than ",
         abi::kMaxChannelMembers, " ranks");
  size_t &largest = dataBytes[ChannelKey::of(op)];
  largest = std::max(largest, op.dataBytes);
  if (op.algorithm == Algorithm::Multimem)
    multicastGroups.insert(op.groups);
  holdsScratch |= op.usesSymmetricScratch;
}

void PeerNeeds::include(const PeerNeeds &other) {
  for (const auto &[key, bytes] : other.dataBytes)
    dataBytes[key] = std::max(dataBytes[key], bytes);
  multicastGroups.insert(other.multicastGroups.begin(),
                         other.multicastGroups.end());
  holdsScratch |= other.holdsScratch;
}

PeerLayout::PeerLayout(const PeerNeeds &needs, size_t scratchBytes) {
  Layout layout;
  layout.add(kHandshakeOffset + sizeof(uint64_t));
  for (const auto &[key, size] : needs.dataBytes)
    channels[key] = {layout.add(sizeof(abi::ChannelControl)), layout.add(size),
                     size};
  if (needs.holdsScratch)
    scratch = layout.add(scratchBytes);
  bytes = layout.size();
}

Channel::Channel(const Gpu &gpu, Allocations &memory, const ContextSetup &setup,
                 const Alarm &alarm, const ChannelKey &key,
                 PeerLayout::Place place, const PeerAddresses &peers,
                 Address scratchBase)
    : gpu(&gpu), epoch(setup.options.firstEpoch) {
  Membership group(key.groups, setup.bootstrap.rank);
  host.index = group.index;
  host.size = group.size();
  host.timeoutNs = std::chrono::nanoseconds(setup.timeout()).count();
  host.hostFailure = alarm.hostFailure();
  host.hostTraps = alarm.hostTraps();
  host.isAlone = peers.areEmulated;
  for (int member = 0; member < group.size(); ++member) {
    Address base = peers.members[member];
    host.members[member] = {base + place.control, base + place.data,
                            base + PeerLayout::kFailureOffset,
                            static_cast<uint64_t>(group.members[member])};
  }
  if (peers.multicast) {
    host.multicastData = peers.multicast + place.data;
    host.scratchToMulticast = peers.multicast - scratchBase;
  }
  onGpu = memory.upload(std::vector{host});

  abi::ChannelControl control{};
  control.completed = *epoch;
  std::ranges::fill(control.arrived, control.completed);
  std::ranges::fill(control.reduced, control.completed);
  std::ranges::fill(control.released, control.completed);
  gpu.upload(ownControl(), &control, sizeof(control));
  if (key.name == "push") {
    std::vector<uint32_t> words(alignUp(place.dataBytes, sizeof(uint32_t)) /
                                    sizeof(uint32_t),
                                control.completed);
    gpu.upload(ownData(), words.data(), words.size() * sizeof(uint32_t));
  }
}

void Channel::send(const OpCall &call, Address input, cu::Stream stream) const {
  if (gpu->callIsCaptured)
    epoch.reset();
  if (epoch)
    ++*epoch;
  size_t chunk = call.chunkBytes();
  Address stamp = ownControl() + offsetof(abi::ChannelControl, stamp);
  size_t arrived =
      offsetof(abi::ChannelControl, arrived) + index() * sizeof(uint32_t);
  // Each receiver reads from index + 1 upwards, so senders serve downwards. At
  // every step, each link then carries one chunk.
  for (size_t step = 1; step < host.size; ++step) {
    size_t receiver = (index() + host.size - step) % host.size;
    const abi::ChannelMember &peer = host.members[receiver];
    gpu->copy(peer.data + index() * chunk, input, chunk, stream);
    if (epoch)
      gpu->check(gpu->driver.streamWriteValue32(stream, peer.control + arrived,
                                                *epoch, 0),
                 "signal a peer");
    else
      gpu->copy(peer.control + arrived, stamp, sizeof(uint32_t), stream);
  }
}

bool Channel::sendsWithKernels(const OpCall &call) const {
  return !epoch || call.chunkBytes() < cu::kLeastEngineCopyBytes;
}

} // namespace commfuse::runtime::cuda
