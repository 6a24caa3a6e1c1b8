//===- StandIns.cpp - Channels whose peers are not there ------------------===//

#include "cuda/StandIns.h"

#include <cmath>

namespace commfuse::runtime::cuda {
namespace {

constexpr uint32_t kEpoch = 1;
constexpr size_t kArrivedOffset = offsetof(abi::ChannelControl, arrived);

Workspaces allocateWorkspaces(Gpu &gpu, const RankSetup &setup,
                              const WorkspaceLayout &layout) {
  auto allocate = [&] {
    Address workspace = gpu.allocate(layout.bytes);
    gpu.clear(workspace, layout.bytes);
    return workspace;
  };
  std::map<int, Address> workspaces = {{setup.bootstrap.rank, allocate()}};
  // Other kernels write only flags to their peers, in words that this rank's
  // own control block has to spare.
  bool sendsData = std::ranges::any_of(layout.channels, [](auto &channel) {
    return channel.first.family == OpKind::GemmReduceScatter;
  });
  for (int peer : layout.peersOf(setup.bootstrap.rank))
    if (peer != setup.bootstrap.rank)
      workspaces[peer] =
          sendsData ? allocate() : workspaces[setup.bootstrap.rank];
  return {workspaces};
}

} // namespace

StandIns::StandIns(Gpu &gpu, const RankSetup &setup)
    : StandIns(gpu, setup,
               WorkspaceLayout(setup.program.manifest, [&](const Op &op) {
                 return op.hasEpilogue ||
                        (op.isFused() && setup.emulatesPeers());
               })) {}

StandIns::StandIns(Gpu &gpu, const RankSetup &setup,
                   const WorkspaceLayout &layout)
    : gpu(gpu), setup(setup),
      channels(gpu, setup, layout, allocateWorkspaces(gpu, setup, layout)),
      started(gpu.createEvent()) {}

const Channel &StandIns::open(const Op &op) const {
  const Channel &channel = *channels.find(op);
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
