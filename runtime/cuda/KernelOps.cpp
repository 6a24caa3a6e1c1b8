//===- KernelOps.cpp - Ops that generated kernels carry out ---------------===//

#include "cuda/KernelOps.h"

namespace commfuse::runtime::cuda {
namespace {

/// Takes the operands up to the last GEMM's, and returns that GEMM's result.
Address launchGemms(Kernel &kernel, OpCall &call, const Channel *channel) {
  using Source = TensorMapSpec::Source;
  const Op &op = call.op;
  Address lhs = call.take();
  OpCall atFirstWeight = call;
  kernel.add(abi::GemmParameters{channel ? channel->view() : 0,
                                 static_cast<uint64_t>(op.index),
                                 static_cast<uint64_t>(call.batch), lhs});
  GemmOperands gemm{};
  for (const GemmShape &shape : op.gemms) {
    gemm = call.takeGemm(lhs, shape);
    kernel.add(abi::GemmOperands{gemm.weight, gemm.bias, gemm.result});
  }

  auto findWeight = [&](size_t index) {
    OpCall reader = atFirstWeight;
    for (const GemmShape &earlier : std::span(op.gemms).first(index))
      reader.takeGemm(lhs, earlier);
    return reader.peek();
  };
  for (const TensorMapSpec &map : kernel.spec.tensorMaps)
    kernel.addTensorMap(map,
                        map.source == Source::Lhs        ? lhs
                        : map.source == Source::Gathered ? channel->ownData()
                                                         : findWeight(map.gemm),
                        map.rowsVary ? call.scale(map.rows) : map.rows);
  kernel.launch();
  return gemm.result;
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
    return
        [kernel](OpCall call) mutable { launchGemms(kernel, call, nullptr); };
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
  return [&op, &channel, collect,
          gemms = kernels.loadSpinning(*op.kernel)](OpCall call) mutable {
    Address own = call.peek(), result = launchGemms(gemms, call, &channel);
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
