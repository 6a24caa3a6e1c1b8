//===- Channels.cpp - Channels in the memory of a group's GPUs ------------===//

#include "cuda/Channels.h"

namespace commfuse::runtime::cuda {

static_assert(Layout::kAlignment % abi::kArenaAlignment == 0);

WorkspaceLayout::WorkspaceLayout(
    const Manifest &manifest, const std::function<bool(const Op &)> &wanted) {
  std::map<Key, size_t> dataBytes;
  for (const Op &op : manifest.ops) {
    if (!op.communicates() || !wanted(op))
      continue;
    if (op.groupSize() > abi::kMaxChannelMembers)
      fail(op.describe(), " needs NCCL, because it has more than ",
           abi::kMaxChannelMembers, " ranks");
    size_t &largest = dataBytes[keyOf(op)];
    largest = std::max(largest, op.chunkBytes() * op.groupSize());
  }
  Layout layout;
  layout.add(kHandshakeOffset + sizeof(uint64_t));
  for (const auto &[key, size] : dataBytes)
    channels[key] = {layout.add(sizeof(abi::ChannelControl)), layout.add(size)};
  bytes = layout.size();
}

std::set<int> WorkspaceLayout::peersOf(int rank) const {
  std::set<int> peers;
  for (const auto &[key, place] : channels)
    for (int member : Membership(key.second, rank).members)
      peers.insert(member);
  return peers;
}

Channel::Channel(Gpu &gpu, const RankSetup &setup, const Groups &groups,
                 WorkspaceLayout::Place place, const PeerWorkspaces &workspaces)
    : gpu(gpu), deviceView(gpu.allocate(sizeof(host))) {
  Membership group(groups, setup.bootstrap.rank);
  host.index = group.index;
  host.size = group.size();
  host.timeoutNs = std::chrono::nanoseconds(setup.timeout()).count();
  for (int member = 0; member < group.size(); ++member) {
    int rank = group.members[member];
    Address base = workspaces.at(rank);
    host.members[member] = {base + place.control, base + place.data,
                            base + WorkspaceLayout::kFailureOffset,
                            static_cast<uint64_t>(rank)};
  }
  gpu.upload(deviceView, &host, sizeof(host));

  abi::ChannelControl control{};
  control.completed = setup.options.firstEpoch;
  std::ranges::fill(control.arrived, control.completed);
  std::ranges::fill(control.released, control.completed);
  gpu.upload(ownControl(), &control, sizeof(control));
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
    Address from = input + (call.op.scatters() ? receiver * chunk : 0);
    gpu.copy(peer.data + index() * chunk, from, chunk, stream);
    gpu.copy(peer.control + arrived, stamp, sizeof(uint32_t), stream);
  }
}

Channels::Channels(Gpu &gpu, const RankSetup &setup,
                   const WorkspaceLayout &layout,
                   const PeerWorkspaces &workspaces)
    : gpu(gpu), setup(setup), failure(workspaces.at(setup.bootstrap.rank) +
                                      WorkspaceLayout::kFailureOffset) {
  gpu.clear(failure, sizeof(uint64_t));
  for (const auto &[key, place] : layout.channels)
    channels.try_emplace(key, gpu, setup, key.second, place, workspaces);
}

const Channel *Channels::find(const Op &op) const {
  auto found = channels.find(WorkspaceLayout::keyOf(op));
  return found == channels.end() ? nullptr : &found->second;
}

void Channels::checkFailure() const {
  uint64_t word = gpu.download<uint64_t>(failure);
  if (word == 0)
    return;
  const std::vector<Op> &ops = setup.program.manifest.ops;
  size_t op = (word >> abi::kFailedOpShift) - 1;
  if (op >= ops.size())
    fail("the memory between the ranks is corrupt");
  fail(ops[op].describe(), " timed out after ", setup.timeout().count(),
       " ms, waiting for rank ", static_cast<uint32_t>(word));
}

} // namespace commfuse::runtime::cuda
