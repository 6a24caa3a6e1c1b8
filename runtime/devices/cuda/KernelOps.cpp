//===- KernelOps.cpp - Ops that generated kernels carry out ---------------===//

#include "devices/cuda/KernelOps.h"

namespace commfuse::runtime::cuda {
namespace {

PreparedOp prepareCollective(Kernel kernel, const Channel *channel,
                             uint64_t id) {
  return [=](OpCall call) mutable {
    kernel.add(abi::CollectiveParameters{channel ? channel->view() : 0, id,
                                         static_cast<uint64_t>(call.batch)});
    for (size_t i = 0; i < call.op.operandCount; ++i)
      kernel.add(call.take());
    kernel.launch();
  };
}

} // namespace

Address KernelOps::launchGemms(Kernel &kernel, OpCall &call,
                               const Channel *channel) {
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

  kernel.add(abi::GemmParameters{channel ? channel->view() : 0, setup.idOf(op),
                                 static_cast<uint64_t>(call.batch),
                                 gemms.front().lhs});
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
  bool awaitsKernels =
      op.kind == OpKind::AllGatherGemm && channel->sendsWithKernels(call);
  kernel.launchResident(std::max<unsigned>(
      gpu.gemmOptions.reservedMultiprocessors, awaitsKernels));
  return gemms.back().result;
}

KernelOps::KernelOps(Gpu &gpu, const RankSetup &setup)
    : gpu(gpu), setup(setup), kernels(gpu, setup), forked(gpu.createEvent()),
      joined(gpu.createEvent()) {}

PreparedOp KernelOps::prepareLocal(const Op &op) {
  if (op.kind == OpKind::Copy)
    return [this](OpCall call) {
      Address from = call.take();
      gpu.copy(call.take(), from, call.scale(call.op.copyBytes), gpu.stream());
    };
  if (op.kind == OpKind::Gemm)
    return [this, kernel = kernels.loadPersistent(*op.kernel)](
               OpCall call) mutable { launchGemms(kernel, call, nullptr); };
  return [kernel = kernels.load(*op.kernel), &op](OpCall call) mutable {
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
          kernel = kernels.loadSpinning(*op.kernel)](OpCall call) mutable {
    Address own = call.peek(), result = launchGemms(kernel, call, &channel);
    if (!collect)
      return;
    if (op.kind == OpKind::GemmReduceScatter)
      own = channel.ownData() + channel.index() * call.chunkBytes();
    else
      result = call.take();
    collect
        ->add(abi::CollectParameters{channel.view(), setup.idOf(op),
                                     static_cast<uint64_t>(call.batch), own,
                                     result})
        .launch();
  };
}

PreparedOp KernelOps::prepareNormAlone(const Op &op) {
  return prepareCollective(kernels.load(*op.normAlone), nullptr,
                           setup.idOf(op));
}

PreparedOp KernelOps::prepareOnChannel(const Op &op, const Channel &channel) {
  if (!op.isFused()) {
    bool fallsBack = op.withoutMulticast && !channel.hasMulticast();
    return prepareCollective(
        kernels.loadSpinning(fallsBack ? *op.withoutMulticast : *op.kernel),
        &channel, setup.idOf(op));
  }
  if (!op.kernel)
    return prepareCollective(kernels.loadSpinning(*op.collect), &channel,
                             setup.idOf(op));
  PreparedOp finish = prepareWithoutCopies(op, channel);
  // Its kernel sends the chunks itself.
  if (op.kind == OpKind::GemmReduceScatter)
    return finish;
  return [this, &op, &channel, finish,
          acquire = kernels.loadSpinning(*op.acquire)](OpCall call) mutable {
    acquire.add(abi::AcquireParameters{channel.view(), setup.idOf(op)})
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
