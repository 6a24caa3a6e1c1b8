//===- LibraryOps.cpp - Ops that cuBLASLt and NCCL carry out --------------===//

#include "cuda/LibraryOps.h"

namespace commfuse::runtime::cuda {
namespace {

/// A size for each of the op's operands, in their order, that is large enough.
std::vector<size_t> boundOperands(const Op &op) {
  size_t wholeBytes = op.communicates() ? op.chunkBytes() * op.groupSize() : 0;
  if (op.kind == OpKind::AllReduce) {
    std::vector<size_t> sizes;
    for (size_t i = 0; i < op.operandCount; ++i)
      sizes.push_back(op.parts[i % op.parts.size()] * sizeOf(op.type));
    return sizes;
  }
  if (op.gemms.empty())
    return {op.inputBytes(), op.joins() ? wholeBytes : op.chunkBytes()};
  bool sums = op.kind == OpKind::GemmReduceScatter;
  std::vector<size_t> sizes;
  for (const GemmShape &gemm : op.gemms) {
    if (sums || sizes.empty())
      sizes.push_back(gemm.lhsBytes());
    sizes.push_back(gemm.weightBytes());
    if (gemm.hasBias)
      sizes.push_back(gemm.biasBytes());
    if (!sums || &gemm == &op.gemms.back())
      sizes.push_back(gemm.resultBytes());
  }
  if (op.returnsGathered)
    sizes.push_back(wholeBytes);
  return sizes;
}

size_t findIntermediateBytes(const Op &op) {
  size_t copies =
      op.isFused() + (op.inputRun.elements != 0) + (op.resultRun.elements != 0);
  return copies == 0 ? 0 : copies * op.chunkBytes() * op.groupSize();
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

void LibraryOps::runCollective(const OpCall &call, Communicator &communicator) {
  const Op &op = call.op;
  if (op.kind == OpKind::AllReduce)
    return communicator.enqueueAllReduce(call, gpu.stream());

  size_t chunk = call.chunkBytes(), members = op.groupSize();
  Address input = call.peek(0), result = call.peek(1), unused = intermediate;
  if (op.inputRun.elements != 0) {
    size_t run = call.runBytes(op.inputRun);
    for (size_t member = 0; member < members; ++member)
      gpu.copyRows(unused + member * chunk, run, input + member * run,
                   members * run, run, chunk / run);
    input = std::exchange(unused, unused + members * chunk);
  }
  if (op.resultRun.elements == 0)
    return communicator.enqueue(call, input, result, gpu.stream());
  communicator.enqueue(call, input, unused, gpu.stream());
  size_t run = call.runBytes(op.resultRun);
  for (size_t member = 0; member < members; ++member)
    gpu.copyRows(result + member * run, members * run, unused + member * chunk,
                 run, run, chunk / run);
}

void LibraryOps::run(OpCall call, Communicator *communicator) {
  const Op &op = call.op;
  if (op.gemms.empty())
    return runCollective(call, *communicator);

  if (op.kind == OpKind::GemmReduceScatter) {
    Address result = call.takeTerms(
        intermediate, std::bind_front(&LibraryGemms::run, &*gemms));
    return communicator->enqueue(call, intermediate, result, gpu.stream());
  }

  Address input = call.take();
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
    intermediateBytes = std::max(intermediateBytes, findIntermediateBytes(*op));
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
