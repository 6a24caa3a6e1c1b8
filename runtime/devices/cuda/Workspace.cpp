//===- Workspace.cpp - The memory that GPU programs share -----------------===//

#include "devices/cuda/Workspace.h"

namespace commfuse::runtime::cuda {

bool usesLibrary(const Op &op, const schema::Alternative &alternative) {
  // NCCL has no use for a group of one.
  return findStep<schema::Collective>(alternative) ||
         (op.exchange && !alternative.channel && op.groupSize() > 1);
}

void Workspace::Needs::include(const Needs &other) {
  peers.include(other.peers);
  scratchBytes = std::max(scratchBytes, other.scratchBytes);
  for (size_t i : {0, 1})
    stagingBytes[i] = std::max(stagingBytes[i], other.stagingBytes[i]);
}

void Workspace::Needs::outgrow(const Needs &before) {
  auto grow = [](size_t &bytes, size_t old) {
    bytes = bytes > old ? std::max(bytes, 2 * old) : old;
  };
  peers.include(before.peers);
  for (const auto &[key, old] : before.peers.dataBytes)
    grow(peers.dataBytes.at(key), old);
  grow(scratchBytes, before.scratchBytes);
  for (size_t i : {0, 1})
    grow(stagingBytes[i], before.stagingBytes[i]);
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

auto Workspace::findObstacle(const Op &op,
                             const schema::Alternative &alternative)
    -> std::optional<Obstacle> {
  if (usesLibrary(op, alternative) && !platform.loadNccl)
    return Obstacle{Obstacle::Library, "the ranks share a process"};
  if (!alternative.channel || setup.emulatesPeers())
    return std::nullopt;
  access.probe(op.groups, alternative.channel->needsMulticast);
  const PeerAccess::Reach &reach = access[op.groups];
  if (!reach.withoutPeers.empty())
    return Obstacle{Obstacle::Peers, reach.withoutPeers};
  if (alternative.channel->needsMulticast && !reach.withoutMulticast.empty())
    return Obstacle{Obstacle::Multicast, reach.withoutMulticast};
  return std::nullopt;
}

auto Workspace::select(const Op &op, const Verdicts &verdicts) -> Selection {
  // The kernels of other ops read more of their peers than flags.
  if (setup.emulatesPeers() && op.communicates() &&
      op.schedule->category != "fused")
    fail(op.describe(), " is not fused, and so cannot run on an emulated link");
  Selection selection;
  size_t covered = 0;
  for (Choice choice : listChoices(op, verdicts)) {
    if (choice.maxBatch <= covered && !isOnTrial(op, verdicts))
      continue;
    if (std::optional<Obstacle> obstacle =
            findObstacle(op, *choice.alternative)) {
      selection.obstacles.push_back(*obstacle);
      continue;
    }
    selection.choices.push_back(choice);
    covered = std::max(covered, choice.maxBatch);
  }
  if (covered >= op.schedule->maxBatch || selection.obstacles.empty())
    return selection;
  constexpr const char *kNeeds[] = {"NCCL", "peer memory", "multicast"};
  const Obstacle &last = selection.obstacles.back();
  fail(op.describe(), " was compiled to need ", kNeeds[last.kind], ", but ",
       last.reason);
}

auto Workspace::findNeeds(const Manifest &manifest, const Verdicts &verdicts)
    -> Needs {
  Needs needs{.scratchBytes = manifest.scratchBytes()};
  for (const Op &op : manifest.ops) {
    size_t &staging = needs.stagingBytes[op.communicates()];
    for (auto [alternative, maxBatch] : select(op, verdicts).choices) {
      if (alternative->channel && !setup.emulatesPeers())
        needs.peers.include(op, *alternative->channel);
      staging = std::max(staging, alternative->stagingBytes);
    }
    if (!isOnTrial(op, verdicts))
      continue;
    const schema::Trial &trial = *op.schedule->trial;
    staging = std::max(staging,
                       op.schedule->alternatives[trial.reference].stagingBytes);
    Layout scratch;
    for (const schema::TrialOperand &operand : trial.operands)
      if (operand.isInScratch)
        scratch.add(operand.extent.bytes);
    needs.scratchBytes = std::max(needs.scratchBytes, scratch.size());
  }
  return needs;
}

Lease Workspace::reserve(const Manifest &manifest, const Verdicts &verdicts) {
  bool pinned = isPinned();
  while (true) {
    Needs own = findNeeds(manifest, verdicts);
    Lease lease = tenants.add(own);
    Needs all = tenants.combine();
    // Memory that a graph holds stays, so the next should last for long.
    if (pinned)
      all.outgrow(current->fits);
    if (current && current->fits == all)
      return lease;
    std::optional<PeerMemory::Refusal> refusal = rebuild(all);
    // Multicast may have failed late.
    if (!refusal && findNeeds(manifest, verdicts) == own)
      return lease;
    if (!refusal)
      continue;
    if (std::ranges::any_of(channels, [&](const auto &channel) {
          return channel.first.groups == refusal->groups;
        }))
      fail(refusal->reason);
    if (refusal->spoilsCommunicator)
      communicators.discard(refusal->groups, refusal->reason);
    access[refusal->groups].withoutPeers = refusal->reason;
  }
}

void Workspace::renew() {
  if (std::optional<PeerMemory::Refusal> refusal =
          rebuild(Needs(current->fits)))
    fail(refusal->reason);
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
  for (size_t i : {0, 1})
    next->staging[i] = allocate(needs.stagingBytes[i]);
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
