//===- LibraryOps.cpp - Ops that cuBLASLt and NCCL carry out --------------===//

#include "cuda/LibraryOps.h"

namespace commfuse::runtime::cuda {
namespace {

/// A size for each of the op's operands, in their order, that is large enough.
std::vector<size_t> boundOperands(const Op &op) {
  size_t wholeBytes = op.communicates() ? op.chunkBytes() * op.groupSize() : 0;
  if (op.gemms.empty())
    return {op.inputBytes(), op.joins() ? wholeBytes : op.chunkBytes()};
  std::vector<size_t> sizes = {op.gemms.front().lhsBytes()};
  for (const GemmShape &gemm : op.gemms) {
    sizes.push_back(gemm.weightBytes());
    if (gemm.hasBias)
      sizes.push_back(gemm.biasBytes());
    sizes.push_back(gemm.resultBytes());
  }
  if (op.returnsGathered)
    sizes.push_back(wholeBytes);
  return sizes;
}

} // namespace

Communicator *LibraryOps::findCommunicator(const Op &op) {
  if (!op.communicates())
    return nullptr;
  return &communicators
              .try_emplace(op.groups, platform.loadNccl(), setup, op.groups)
              .first->second;
}

PreparedOp LibraryOps::prepare(const Op &op) {
  if (op.communicates())
    Communicator::checkSupported(op);
  if (!op.gemms.empty() && !gemms)
    gemms.emplace(gpu, platform.loadBlasLt(), platform.blasWorkspaceBytes);
  try {
    for (const GemmShape &gemm : op.gemms)
      gemms->prepare(gemm);
  } catch (const Error &error) {
    fail(op.describe(), ": ", error.what());
  }
  prepared.push_back(&op);
  return [this, communicator = findCommunicator(op)](OpCall call) {
    run(call, communicator);
  };
}

void LibraryOps::run(OpCall call, Communicator *communicator) {
  const Op &op = call.op;
  Address input = call.take();
  if (op.gemms.empty())
    return communicator->enqueue(call, input, call.take(), gpu.stream());

  if (op.kind == OpKind::GemmReduceScatter) {
    GemmOperands gemm = call.takeGemm(input, op.gemms[0]);
    Address result = std::exchange(gemm.result, intermediate);
    gemms->run(call.scale(op.gemms[0]), gemm);
    return communicator->enqueue(call, intermediate, result, gpu.stream());
  }

  if (op.kind == OpKind::AllGatherGemm) {
    communicator->enqueue(call, input, intermediate, gpu.stream());
    input = intermediate;
  }
  for (const GemmShape &shape : op.gemms)
    gemms->run(call.scale(shape), call.takeGemm(input, shape));
  if (op.returnsGathered)
    gpu.copy(call.take(), intermediate, call.chunkBytes() * op.groupSize(),
             gpu.stream());
}

void LibraryOps::finishPreparing(const std::function<void()> &wait) {
  if (prepared.empty())
    return;
  size_t intermediateBytes = 0, trialBytes = 0;
  std::map<const Op *, std::vector<uint64_t>> trialOperands;
  for (const Op *op : prepared) {
    if (op->isFused())
      intermediateBytes =
          std::max(intermediateBytes, op->chunkBytes() * op->groupSize());
    Layout layout;
    for (size_t bytes : boundOperands(*op))
      trialOperands[op].push_back(layout.add(bytes));
    trialBytes = std::max(trialBytes, layout.size());
  }
  if (intermediateBytes != 0)
    intermediate = gpu.allocate(intermediateBytes);

  Address trial = gpu.allocate(trialBytes);
  gpu.clear(trial, trialBytes);
  setup.bootstrap.barrier();
  for (const Op *op : prepared) {
    for (uint64_t &operand : trialOperands[op])
      operand += trial;
    run({*op, op->maxBatch, trialOperands[op].data()}, findCommunicator(*op));
  }
  setup.bootstrap.barrier();
  wait();
  gpu.free(trial);
}

void LibraryOps::checkHealth() const {
  for (const auto &[groups, communicator] : communicators)
    communicator.checkHealth();
}

void LibraryOps::close() {
  for (auto &[groups, communicator] : communicators)
    communicator.close();
}

void LibraryOps::abort() {
  for (auto &[groups, communicator] : communicators)
    communicator.abort();
}

} // namespace commfuse::runtime::cuda
