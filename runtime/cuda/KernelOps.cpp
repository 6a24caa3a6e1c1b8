//===- KernelOps.cpp - Ops that generated kernels carry out ---------------===//

#include "cuda/KernelOps.h"

namespace commfuse::runtime::cuda {
namespace {

/// Takes the operands up to the last GEMM's, and returns that GEMM's result.
/// `gemms` is space to work in.
Address launchGemms(Kernel &kernel, OpCall &call, const Channel *channel,
                    std::vector<GemmOperands> &gemms) {
  using Source = TensorMapSpec::Source;
  const Op &op = call.op;
  bool sums = op.kind == OpKind::GemmReduceScatter;
  gemms.clear();
  if (sums) {
    Address result =
        call.takeTerms(0, [&](const GemmShape &, GemmOperands term) {
          gemms.push_back(term);
        });
    gemms.front().result = gemms.back().result = result;
  } else {
    Address lhs = call.take();
    for (const GemmShape &shape : op.gemms)
      gemms.push_back(call.takeGemm(lhs, shape));
  }

  kernel.add(abi::GemmParameters{
      channel ? channel->view() : 0, static_cast<uint64_t>(op.index),
      static_cast<uint64_t>(call.batch), gemms.front().lhs});
  for (const GemmOperands &gemm : gemms) {
    if (sums && &gemm != &gemms.front())
      kernel.add(abi::TermOperands{gemm.lhs, gemm.weight});
    else
      kernel.add(abi::GemmOperands{gemm.weight, gemm.bias, gemm.result});
  }
  for (const TensorMapSpec &map : kernel.spec.tensorMaps)
    kernel.addTensorMap(map,
                        map.source == Source::Lhs ? gemms[map.gemm].lhs
                        : map.source == Source::Gathered
                            ? channel->ownData()
                            : gemms[map.gemm].weight,
                        map.rowsVary ? call.scale(map.rows) : map.rows);
  kernel.launch();
  return gemms.back().result;
}

PreparedOp prepareCollective(Kernel kernel, Address view) {
  return [=](OpCall call) mutable {
    kernel.add(abi::CollectiveParameters{view,
                                         static_cast<uint64_t>(call.op.index),
                                         static_cast<uint64_t>(call.batch)});
    for (size_t i = 0; i < call.op.operandCount; ++i)
      kernel.add(call.take());
    kernel.launch();
  };
}

} // namespace

KernelOps::KernelOps(Gpu &gpu, const RankSetup &setup)
    : gpu(gpu), kernels(gpu, setup), forked(gpu.createEvent()),
      joined(gpu.createEvent()) {}

PreparedOp KernelOps::prepareLocal(const Op &op) {
  if (op.kind == OpKind::Copy)
    return [this](OpCall call) {
      Address from = call.take();
      gpu.copy(call.take(), from, call.scale(call.op.copyBytes), gpu.stream());
    };
  Kernel kernel = op.kernel->tensorMaps.empty()
                      ? kernels.load(*op.kernel)
                      : kernels.loadPersistent(*op.kernel);
  if (op.kind == OpKind::Gemm)
    return [this, kernel](OpCall call) mutable {
      launchGemms(kernel, call, nullptr, gemmOperands);
    };
  return [kernel, &op](OpCall call) mutable {
    for (size_t i = 0; i < op.operandCount; ++i)
      kernel.add(call.take());
    kernel.launch((kernel.spec.grid[0] * call.batch + op.maxBatch - 1) /
                  op.maxBatch);
  };
}

PreparedOp KernelOps::prepareWithoutCopies(const Op &op,
                                           const Channel &channel) {
  std::optional<Kernel> collect;
  if (op.collect)
    collect = kernels.loadSpinning(*op.collect);
  return [this, &op, &channel, collect,
          gemms = kernels.loadSpinning(*op.kernel)](OpCall call) mutable {
    Address own = call.peek(),
            result = launchGemms(gemms, call, &channel, gemmOperands);
    if (!collect)
      return;
    if (op.kind == OpKind::GemmReduceScatter)
      own = channel.ownData() + channel.index() * call.chunkBytes();
    else
      result = call.take();
    collect
        ->add(abi::CollectParameters{
            channel.view(), static_cast<uint64_t>(op.index),
            static_cast<uint64_t>(call.batch), own, result})
        .launch();
  };
}

PreparedOp KernelOps::prepareNormAlone(const Op &op) {
  return prepareCollective(kernels.load(*op.normAlone), /*view=*/0);
}

PreparedOp KernelOps::prepareOnChannel(const Op &op, const Channel &channel) {
  if (!op.isFused()) {
    bool fallsBack = op.withoutMulticast && !channel.hasMulticast();
    return prepareCollective(
        kernels.loadSpinning(fallsBack ? *op.withoutMulticast : *op.kernel),
        channel.view());
  }
  if (!op.kernel)
    return prepareCollective(kernels.loadSpinning(*op.collect), channel.view());
  PreparedOp finish = prepareWithoutCopies(op, channel);
  // Its kernel sends the chunks itself.
  if (op.kind == OpKind::GemmReduceScatter)
    return finish;
  return [this, &op, &channel, finish,
          acquire = kernels.loadSpinning(*op.acquire)](OpCall call) mutable {
    acquire
        .add(abi::AcquireParameters{channel.view(),
                                    static_cast<uint64_t>(op.index)})
        .launch();
    // The copies come first, so that the op ends even if the two streams share
    // a hardware queue and run one after the other.
    gpu.order(gpu.stream(), gpu.aside(), forked.get());
    channel.send(call, call.peek(), gpu.aside());
    finish(call);
    // Later ops may overwrite the shard and the stamp.
    gpu.order(gpu.aside(), gpu.stream(), joined.get());
  };
}

} // namespace commfuse::runtime::cuda
