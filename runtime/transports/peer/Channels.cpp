//===- Channels.cpp - Channels in the memory of a group's GPUs ------------===//

#include "transports/peer/Channels.h"

namespace commfuse::runtime::cuda {

static_assert(Layout::kAlignment % abi::kArenaAlignment == 0);

void PeerNeeds::include(const Op &op, const schema::Channel &channel) {
  if (op.groupSize() > abi::kMaxChannelMembers)
    fail(op.describe(), " has a channel of more than ", abi::kMaxChannelMembers,
         " ranks");
  size_t &largest = dataBytes[ChannelKey::of(op, channel)];
  largest = std::max(
      {largest, channel.bytes, op.exchange ? op.exchange->dataBytes : 0});
  if (channel.needsMulticast)
    multicastGroups.insert(op.groups);
  holdsScratch |=
      channel.holdsScratch || (op.exchange && op.exchange->writesScratch);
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
  for (int member = 0; member < group.size(); ++member) {
    Address base = peers.members[member];
    host.members[member] = {base + place.control, base + place.data,
                            base + PeerLayout::kFailureOffset,
                            static_cast<uint64_t>(group.members[member])};
  }
  for (size_t member = 0; peers.areEmulated && member < host.size; ++member)
    host.members[member].control =
        ownControl() + (mirror(member) - index()) * sizeof(abi::PeerFlags);
  if (peers.multicast) {
    host.multicastData = peers.multicast + place.data;
    host.scratchToMulticast = peers.multicast - scratchBase;
  }
  onGpu = memory.upload(std::vector{host});

  abi::ChannelControl control{};
  control.completed = *epoch;
  std::ranges::fill(control.from, abi::PeerFlags{*epoch, *epoch, *epoch});
  for (auto &round : control.slices)
    std::ranges::fill(round, *epoch);
  gpu.upload(ownControl(), &control, sizeof(control));
  if (key.holdsEpochs) {
    std::vector<uint32_t> words(alignUp(place.dataBytes, sizeof(uint32_t)) /
                                    sizeof(uint32_t),
                                control.completed);
    gpu.upload(ownData(), words.data(), words.size() * sizeof(uint32_t));
  }
}

void Channel::beginEpoch() const {
  if (gpu->callIsCaptured)
    epoch.reset();
  if (epoch)
    ++*epoch;
}

void Channel::signal(size_t member, cu::Stream stream) const {
  Address flag =
      host.members[member].control + offsetof(abi::ChannelControl, from) +
      index() * sizeof(abi::PeerFlags) + offsetof(abi::PeerFlags, arrived);
  if (epoch)
    gpu->check(gpu->driver.streamWriteValue32(stream, flag, *epoch, 0),
               "signal a peer");
  else
    gpu->copy(flag, ownControl() + offsetof(abi::ChannelControl, stamp),
              sizeof(uint32_t), stream);
}

} // namespace commfuse::runtime::cuda
