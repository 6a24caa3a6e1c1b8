//===- Workspace.cpp - The memory that GPU programs share -----------------===//

#include "devices/cuda/Workspace.h"

#include "devices/cuda/LibraryOps.h"

namespace commfuse::runtime::cuda {

void Workspace::Needs::include(const Needs &other) {
  peers.include(other.peers);
  scratchBytes = std::max(scratchBytes, other.scratchBytes);
  intermediateBytes = std::max(intermediateBytes, other.intermediateBytes);
}

void Workspace::Needs::outgrow(const Needs &before) {
  auto grow = [](size_t &bytes, size_t old) {
    bytes = bytes > old ? std::max(bytes, 2 * old) : old;
  };
  peers.include(before.peers);
  for (const auto &[key, old] : before.peers.dataBytes)
    grow(peers.dataBytes.at(key), old);
  grow(scratchBytes, before.scratchBytes);
  grow(intermediateBytes, before.intermediateBytes);
}

Workspace::Workspace(Gpu &gpu, const Platform &platform,
                     const ContextSetup &setup, Communicators &communicators,
                     Monitor &monitor)
    : gpu(gpu), platform(platform), setup(setup), communicators(communicators),
      monitor(monitor), access(platform, setup, communicators), tenants([this] {
        this->monitor.failureWord = 0;
        channels.clear();
        current.reset();
      }) {}

bool Workspace::wantsChannel(const Op &op) const {
  if (!op.communicates() || setup.emulatesPeers())
    return false;
  // NCCL has no use for a group of one.
  return !platform.loadNccl || (op.prefersKernel && op.groupSize() > 1);
}

bool Workspace::getsChannel(const Op &op) {
  return wantsChannel(op) && access[op.groups].withoutPeers.empty();
}

const Channel *Workspace::find(const Op &op) {
  return getsChannel(op) ? &channels.at(ChannelKey::of(op)) : nullptr;
}

const PeerAccess::Reach *Workspace::findReach(const Op &op) {
  return wantsChannel(op) ? &access[op.groups] : nullptr;
}

auto Workspace::findNeeds(const Manifest &manifest) -> Needs {
  Needs needs{.scratchBytes = manifest.scratchBytes()};
  for (const Op &op : manifest.ops) {
    bool hasChannel = getsChannel(op);
    if (hasChannel)
      needs.peers.include(op);
    if (op.communicates() && !op.isTableOp() && !op.hasEpilogue &&
        !setup.emulatesPeers() && !(hasChannel && op.kernel))
      needs.intermediateBytes = std::max(needs.intermediateBytes,
                                         LibraryOps::findIntermediateBytes(op));
  }
  return needs;
}

Lease Workspace::reserve(const Manifest &manifest) {
  for (const Op &op : manifest.ops)
    if (wantsChannel(op))
      access.probe(op.groups, op.algorithm == Algorithm::Multimem);
  bool pinned = isPinned();
  while (true) {
    Lease lease = tenants.add(findNeeds(manifest));
    Needs all = tenants.combine();
    // Memory that a graph holds stays, so the next should last for long.
    if (pinned)
      all.outgrow(current->fits);
    if (current && current->fits == all)
      return lease;
    std::optional<PeerMemory::Refusal> refusal = rebuild(all);
    if (!refusal)
      return lease;
    if (std::ranges::any_of(channels, [&](const auto &channel) {
          return channel.first.groups == refusal->groups;
        }))
      fail(refusal->reason);
    if (refusal->spoilsCommunicator)
      communicators.discard(refusal->groups, refusal->reason);
    access[refusal->groups].withoutPeers = refusal->reason;
  }
}

bool Workspace::isPinned() {
  std::erase_if(history, [](const auto &memory) { return memory.expired(); });
  std::array<size_t, 2> own{current.use_count() > 1, history.size()};
  // NCCL finds a window's multicast address from those that the rank still has.
  for (const auto &other : setup.bootstrap.allGather(own))
    if (other != own)
      fail("the ranks differ in the calls that they have captured in graphs");
  return own.front();
}

std::optional<PeerMemory::Refusal> Workspace::rebuild(const Needs &needs) {
  std::shared_ptr<Memory> next(
      new Memory{needs, Allocations(gpu), {gpu, platform, setup}});
  PeerLayout layout(needs.peers, needs.scratchBytes);
  std::map<ChannelKey, Channel> opened;
  Address base = 0;
  if (!layout.channels.empty()) {
    if (auto refusal = next->shared.connect(needs.peers, layout.bytes, access,
                                            communicators, monitor))
      return refusal;
    base = next->shared.own();
    next->bytes = layout.bytes;
    gpu.clear(base + PeerLayout::kFailureOffset, sizeof(uint64_t));
    for (const auto &[key, place] : layout.channels)
      opened.try_emplace(key, gpu, next->own, setup, monitor.alarm, key, place,
                         next->shared.of(key.groups), base);
  }
  auto allocate = [&](size_t bytes) {
    next->bytes += bytes;
    return bytes == 0 ? 0 : next->own.allocate(bytes);
  };
  next->scratch =
      layout.scratch ? base + *layout.scratch : allocate(needs.scratchBytes);
  next->intermediate = allocate(needs.intermediateBytes);
  monitor.awaitSetUp();
  setup.bootstrap.barrier();

  std::erase_if(channels,
                [&](const auto &old) { return !opened.contains(old.first); });
  for (const auto &[key, channel] : opened) {
    channels.insert_or_assign(key, channel);
    if (platform.loadNccl)
      communicators.get(key.groups).isInUse = true;
  }
  monitor.failureWord = base ? base + PeerLayout::kFailureOffset : 0;
  history.push_back(current = std::move(next));
  return std::nullopt;
}

} // namespace commfuse::runtime::cuda
