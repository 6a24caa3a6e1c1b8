//===- StandIns.cpp - Channels whose peers are not there ------------------===//

#include "devices/cuda/StandIns.h"

#include <cmath>

namespace commfuse::runtime::cuda {
namespace {

constexpr uint32_t kEpoch = 1;
constexpr size_t kArrivedOffset = offsetof(abi::ChannelControl, arrived);

} // namespace

StandIns::StandIns(Gpu &gpu, const RankSetup &setup, const Alarm &alarm,
                   std::span<const Op *const> ops)
    : gpu(gpu), setup(setup), memory(gpu), started(gpu.createEvent()) {
  PeerNeeds needs;
  for (const Op *op : ops)
    needs.include(*op);
  PeerLayout layout(needs);
  std::map<int, Address> byRank;
  auto memoryOf = [&](int rank) {
    Address &start = byRank[rank];
    if (!start)
      gpu.clear(start = memory.allocate(layout.bytes), layout.bytes);
    return start;
  };
  for (const auto &[key, place] : layout.channels) {
    // Other kernels write only flags to their peers, in words that this rank's
    // own control block has to spare.
    bool sendsData = key.family == OpKind::GemmReduceScatter;
    PeerAddresses peers{.areEmulated = true};
    for (int peer : Membership(key.groups, setup.bootstrap.rank).members)
      peers.members.push_back(
          memoryOf(sendsData ? peer : setup.bootstrap.rank));
    channels.try_emplace(key, gpu, memory, setup, alarm, key, place, peers,
                         /*scratchBase=*/0);
  }
}

const Channel &StandIns::open(const Op &op) const {
  const Channel &channel = channels.at(ChannelKey::of(op));
  abi::ChannelControl control{};
  std::ranges::fill(control.arrived, kEpoch);
  std::ranges::fill(control.released, kEpoch);
  gpu.upload(channel.ownControl(), &control, sizeof(control));
  return channel;
}

void StandIns::rewind(const Channel &channel) const {
  gpu.clear(channel.ownControl() + offsetof(abi::ChannelControl, completed),
            sizeof(uint32_t));
}

PreparedOp StandIns::prepareAfterNccl(const Op &op, KernelOps &kernels,
                                      LibraryOps &libraries) {
  if (op.kind != OpKind::AllGatherGemm)
    fail(op.describe(), " has an epilogue, so it needs peer memory");
  Op &gather = gathers.emplace_back(op);
  gather.gemms.clear();
  gather.returnsGathered = false;
  const Channel &channel = open(op);
  return [this, &gather, &channel, communicate = libraries.prepare(gather),
          compute = kernels.prepareWithoutCopies(op, channel)](OpCall call) {
    uint64_t operands[] = {call.peek(), channel.ownData()};
    communicate({gather, call.batch, operands});
    rewind(channel);
    compute(call);
  };
}

PreparedOp StandIns::prepareEmulated(const Op &op, KernelOps &kernels) {
  if (!op.isFused())
    fail(op.describe(), " is not fused, and so cannot run on an emulated link");
  if (!op.kernel)
    fail(op.describe(), " spans nodes, and so cannot run on an emulated link");
  const Channel &channel = open(op);
  return [this, &op, &channel, filled = op.scatters(),
          compute =
              kernels.prepareWithoutCopies(op, channel)](OpCall call) mutable {
    // Tensor cores draw less power on zeros, and run faster than they would.
    if (!std::exchange(filled, true))
      for (size_t member = 0; member < op.groupSize(); ++member)
        gpu.copy(channel.ownData() + member * call.chunkBytes(), call.peek(),
                 call.chunkBytes(), gpu.stream());
    rewind(channel);
    if (std::isinf(setup.options.emulatedLinkGbPerS))
      return compute(call);
    gpu.clear(channel.ownControl() + kArrivedOffset,
              sizeof(abi::ChannelControl::arrived));
    gpu.order(gpu.stream(), gpu.aside(), started.get());
    compute(call);
    signalArrivals(call, channel);
  };
}

/// The host keeps the pace, since a kernel that did would take a multiprocessor
/// from the one that is timed. It polls without a pause, for precision.
void StandIns::signalArrivals(const OpCall &call,
                              const Channel &channel) const {
  cu::Result result;
  for (Backoff wait;
       (result = gpu.driver.streamQuery(gpu.aside())) == cu::Result::NotReady;)
    if (wait.elapsed() > setup.timeout())
      fail(call.op.describe(), " did not start within ",
           setup.timeout().count(), " ms");
  gpu.check(result, "wait for the GPU");

  std::chrono::duration<double, std::nano> perChunk(
      call.chunkBytes() / setup.options.emulatedLinkGbPerS);
  size_t size = call.op.groupSize();
  if ((size - 1) * perChunk > setup.timeout())
    fail(call.op.describe(), " would time out on so slow a link");
  Clock::time_point start = Clock::now();
  for (size_t step = 1; step < size; ++step) {
    while (Clock::now() - start < step * perChunk) {
    }
    size_t sender = (channel.index() + step) % size;
    gpu.check(gpu.driver.memcpyHtoDAsync(channel.ownControl() + kArrivedOffset +
                                             sender * sizeof(kEpoch),
                                         &kEpoch, sizeof(kEpoch), gpu.aside()),
              "signal an arrival");
  }
  gpu.order(gpu.aside(), gpu.stream(), started.get());
}

} // namespace commfuse::runtime::cuda
