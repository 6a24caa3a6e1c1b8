//===- KernelOps.cpp - Ops that generated kernels carry out ---------------===//

#include "cuda/KernelOps.h"

namespace commfuse::runtime::cuda {
namespace {

abi::GemmParameters toParameters(const GemmOperands &gemm, Address view,
                                 const Op &op, bool release) {
  return {gemm.lhs,    gemm.weight, gemm.bias,
          gemm.result, view,        static_cast<uint64_t>(op.index),
          release};
}

void launchAcquire(const Kernel &kernel, const Op &op, const Channel &channel) {
  kernel.launch(
      abi::AcquireParameters{channel.view(), static_cast<uint64_t>(op.index)});
}

void launchCollect(const Kernel &kernel, const Op &op, const Channel &channel,
                   Address own, Address result) {
  kernel.launch(abi::CollectParameters{
      channel.view(), static_cast<uint64_t>(op.index), own, result});
}

} // namespace

KernelOps::KernelOps(Gpu &gpu, const RankSetup &setup)
    : gpu(gpu), kernels(gpu, setup), sideStream(gpu.createStream()),
      forked(gpu.createEvent()), joined(gpu.createEvent()) {}

PreparedOp KernelOps::prepareLocal(const Op &op) {
  if (op.kind == OpKind::Copy)
    return [this, &op](Operands operands) {
      Address from = operands.take();
      gpu.copy(operands.take(), from, op.copyBytes, gpu.stream());
    };
  if (op.kind == OpKind::Kernel)
    return [&op, kernel = kernels.load(*op.kernel)](Operands operands) {
      kernel.launch(operands.rest(), op.kernelOperands);
    };
  return [&op, kernel = kernels.load(*op.gemms[0].kernel)](Operands operands) {
    Address lhs = operands.take();
    GemmOperands gemm = operands.takeGemm(lhs, op.gemms[0].shape);
    kernel.launch(toParameters(gemm, /*view=*/0, op, /*release=*/false));
  };
}

PreparedOp KernelOps::prepareOnChannel(const Op &op, const Channel &channel) {
  if (op.kind == OpKind::AllGatherGemm)
    return prepareAllGatherGemm(op, channel);
  if (op.kind == OpKind::GemmReduceScatter)
    return prepareGemmReduceScatter(op, channel);
  return prepareCollective(op, channel);
}

PreparedOp KernelOps::prepareCollective(const Op &op, const Channel &channel) {
  Kernel acquire = kernels.loadSpinning(*op.acquire);
  Kernel collect = kernels.loadSpinning(*op.collect);
  size_t ownOffset = op.scatters() ? channel.index() * op.chunkBytes() : 0;
  return [=, this, &op, &channel](Operands operands) {
    Address input = operands.take();
    launchAcquire(acquire, op, channel);
    channel.send(op, input, gpu.stream());
    launchCollect(collect, op, channel, input + ownOffset, operands.take());
  };
}

PreparedOp KernelOps::prepareAllGatherGemm(const Op &op,
                                           const Channel &channel) {
  Kernel acquire = kernels.loadSpinning(*op.acquire);
  std::vector<Kernel> gemms;
  for (const GemmSpec &gemm : op.gemms)
    gemms.push_back(kernels.loadSpinning(*gemm.kernel));
  std::optional<Kernel> collect;
  if (op.returnsGathered)
    collect = kernels.loadSpinning(*op.collect);

  return [=, this, &op, &channel](Operands operands) {
    Address shard = operands.take();
    launchAcquire(acquire, op, channel);
    // The copies come first, so that the op ends even if the two streams share
    // a hardware queue and run one after the other.
    gpu.order(gpu.stream(), sideStream.get(), forked.get());
    channel.send(op, shard, sideStream.get());
    for (size_t i = 0; i < gemms.size(); ++i) {
      bool release = i + 1 == gemms.size() && !collect;
      GemmOperands gemm = operands.takeGemm(shard, op.gemms[i].shape);
      gemms[i].launch(toParameters(gemm, channel.view(), op, release));
    }
    if (collect)
      launchCollect(*collect, op, channel, shard, operands.take());
    // Later ops may overwrite the shard and the stamp.
    gpu.order(sideStream.get(), gpu.stream(), joined.get());
  };
}

PreparedOp KernelOps::prepareGemmReduceScatter(const Op &op,
                                               const Channel &channel) {
  Kernel product = kernels.loadSpinning(*op.gemms[0].kernel);
  Kernel collect = kernels.loadSpinning(*op.collect);
  Address own = channel.ownData() + channel.index() * op.chunkBytes();
  return [=, &op, &channel](Operands operands) {
    Address lhs = operands.take();
    GemmOperands gemm = operands.takeGemm(lhs, op.gemms[0].shape);
    product.launch(toParameters(gemm, channel.view(), op, /*release=*/false));
    launchCollect(collect, op, channel, own, gemm.result);
  };
}

} // namespace commfuse::runtime::cuda
