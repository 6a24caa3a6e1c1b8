//===- Channels.cpp - Channels in the memory of a group's GPUs ------------===//

#include "cuda/Channels.h"

namespace commfuse::runtime::cuda {

static_assert(Layout::kAlignment % abi::kArenaAlignment == 0);

WorkspaceLayout::WorkspaceLayout(
    const Manifest &manifest, const std::function<bool(const Op &)> &wanted) {
  std::map<Key, size_t> dataBytes;
  bool holdsScratch = false;
  for (const Op &op : manifest.ops) {
    if (!op.communicates() || !wanted(op))
      continue;
    if (op.groupSize() > abi::kMaxChannelMembers)
      fail(op.describe(), " needs NCCL, because it has more than ",
           abi::kMaxChannelMembers, " ranks");
    size_t &largest = dataBytes[keyOf(op)];
    largest = std::max(largest, op.dataBytes);
    ops.insert(op.index);
    if (op.algorithm == Algorithm::Multimem)
      multicastGroups.insert(op.groups);
    holdsScratch |= op.usesSymmetricScratch;
  }
  Layout layout;
  layout.add(kHandshakeOffset + sizeof(uint64_t));
  for (const auto &[key, size] : dataBytes)
    channels[key] = {layout.add(sizeof(abi::ChannelControl)), layout.add(size),
                     size};
  if (holdsScratch)
    scratch = layout.add(manifest.scratchBytes());
  bytes = layout.size();
}

std::set<int> WorkspaceLayout::peersOf(int rank) const {
  std::set<int> peers;
  for (const auto &[key, place] : channels)
    for (int member : Membership(key.groups, rank).members)
      peers.insert(member);
  return peers;
}

Channel::Channel(Gpu &gpu, const RankSetup &setup,
                 const WorkspaceLayout::Key &key, WorkspaceLayout::Place place,
                 const Workspaces &workspaces)
    : gpu(gpu), deviceView(gpu.allocate(sizeof(host))) {
  Membership group(key.groups, setup.bootstrap.rank);
  host.index = group.index;
  host.size = group.size();
  host.timeoutNs = std::chrono::nanoseconds(setup.timeout()).count();
  for (int member = 0; member < group.size(); ++member) {
    int rank = group.members[member];
    Address base = workspaces.byRank.at(rank);
    host.members[member] = {base + place.control, base + place.data,
                            base + WorkspaceLayout::kFailureOffset,
                            static_cast<uint64_t>(rank)};
  }
  if (auto found = workspaces.multicast.find(key.groups);
      found != workspaces.multicast.end()) {
    host.multicastData = found->second + place.data;
    host.scratchToMulticast =
        found->second - workspaces.byRank.at(setup.bootstrap.rank);
  }
  gpu.upload(deviceView, &host, sizeof(host));

  abi::ChannelControl control{};
  control.completed = setup.options.firstEpoch;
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
  size_t chunk = call.chunkBytes();
  Address stamp = ownControl() + offsetof(abi::ChannelControl, stamp);
  size_t arrived =
      offsetof(abi::ChannelControl, arrived) + index() * sizeof(uint32_t);
  // Each receiver reads from index + 1 upwards, so senders serve downwards. At
  // every step, each link then carries one chunk.
  for (size_t step = 1; step < host.size; ++step) {
    size_t receiver = (index() + host.size - step) % host.size;
    const abi::ChannelMember &peer = host.members[receiver];
    gpu.copy(peer.data + index() * chunk, input, chunk, stream);
    gpu.copy(peer.control + arrived, stamp, sizeof(uint32_t), stream);
  }
}

Channels::Channels(Gpu &gpu, const RankSetup &setup,
                   const WorkspaceLayout &layout, const Workspaces &workspaces)
    : gpu(gpu), setup(setup),
      failure(workspaces.byRank.at(setup.bootstrap.rank) +
              WorkspaceLayout::kFailureOffset),
      ops(layout.ops) {
  gpu.clear(failure, sizeof(uint64_t));
  for (const auto &[key, place] : layout.channels)
    channels.try_emplace(key, gpu, setup, key, place, workspaces);
}

const Channel *Channels::find(const Op &op) const {
  return ops.contains(op.index) ? &channels.at(WorkspaceLayout::keyOf(op))
                                : nullptr;
}

void Channels::checkFailure() const {
  uint64_t word = gpu.download<uint64_t>(failure);
  if (word == 0)
    return;
  const std::vector<Op> &table = setup.program.manifest.ops;
  size_t op = (word >> abi::kFailedOpShift) - 1;
  if (op >= table.size())
    fail("the memory between the ranks is corrupt");
  fail(table[op].describe(), " timed out after ", setup.timeout().count(),
       " ms, waiting for rank ", static_cast<uint32_t>(word));
}

} // namespace commfuse::runtime::cuda
