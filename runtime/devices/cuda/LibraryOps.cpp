//===- LibraryOps.cpp - Ops that cuBLASLt and NCCL carry out --------------===//

#include "devices/cuda/LibraryOps.h"

#include "devices/cuda/Pipeline.h"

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

} // namespace

size_t LibraryOps::findIntermediateBytes(const Op &op) {
  size_t copies =
      op.isFused() + (op.inputRun.elements != 0) + (op.resultRun.elements != 0);
  return copies == 0 ? 0
                     : std::max(copies * op.chunkBytes() * op.groupSize(),
                                op.isFused() ? Pipeline::spaceFor(op) : 0);
}

Communicator *LibraryOps::findCommunicator(const Op &op) {
  if (!op.communicates() || !context.platform.loadNccl)
    return nullptr;
  Communicator &communicator = context.communicators.get(op.groups);
  communicator.isInUse = true;
  return &communicator;
}

void LibraryOps::prepareGemms(const Op &op) {
  if (!op.gemms.empty() && !(gemms = context.gemms.lock()))
    context.gemms = gemms = std::make_shared<LibraryGemms>(
        gpu, context.platform.loadBlasLt(), context.platform.blasWorkspaceBytes,
        context.setup.options.shareGpu ? context.setup.bootstrap.size : 1);
  try {
    for (const GemmShape &gemm : op.gemms)
      gemms->prepare(gemm);
  } catch (const Error &error) {
    fail(op.describe(), ": ", error.what());
  }
}

PreparedOp LibraryOps::prepare(const Op &op) {
  if (op.communicates())
    Communicator::checkSupported(op);
  if (op.isFused() && !betweenStreams)
    betweenStreams = gpu.createEvent();
  prepareGemms(op);
  Communicator *communicator = findCommunicator(op);
  prepared.emplace_back(&op, communicator);
  return [this, communicator](OpCall call) { run(call, communicator); };
}

void LibraryOps::runCollective(const OpCall &call, Communicator &communicator) {
  const Op &op = call.op;
  if (op.kind == OpKind::AllReduce)
    return communicator.enqueueAllReduce(call, gpu.stream());

  size_t chunk = call.chunkBytes(), members = op.groupSize();
  Address input = call.peek(0), result = call.peek(1),
          unused = context.workspace.intermediate();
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

template <typename Communicate>
void LibraryOps::runInTurn(OpCall call, Communicate communicate) {
  const Op &op = call.op;
  Address intermediate = context.workspace.intermediate();
  if (op.kind == OpKind::GemmReduceScatter)
    return communicate(
        intermediate,
        call.takeTerms(intermediate,
                       std::bind_front(&LibraryGemms::run, &*gemms)));

  Address input = call.take();
  if (op.kind == OpKind::AllGatherGemm)
    communicate(std::exchange(input, intermediate), intermediate);
  for (const GemmShape &shape : op.gemms)
    gemms->run(call.scale(shape), call.takeGemm(input, shape));
  if (op.returnsGathered)
    gpu.copy(call.take(), intermediate, call.chunkBytes() * op.groupSize(),
             gpu.stream());
}

void LibraryOps::run(const OpCall &call, Communicator *communicator) {
  if (call.op.gemms.empty())
    return runCollective(call, *communicator);
  if (size_t count = communicator ? Pipeline::countPieces(call) : 1;
      count > 1) {
    pieces += count;
    return Pipeline(gpu, *gemms, *communicator, betweenStreams->get(),
                    context.workspace.intermediate(), call)
        .run();
  }
  runInTurn(call, [&](Address input, Address result) {
    if (communicator)
      communicator->enqueue(call, input, result, gpu.stream());
  });
}

PreparedOp LibraryOps::prepareAround(const Op &op, PreparedOp collective) {
  prepareGemms(op);
  // Its trial has no communicator, and so leaves out the kernel that spins.
  prepared.emplace_back(&op, nullptr);
  return [this, collective = std::move(collective)](OpCall call) {
    runInTurn(call, [&](Address input, Address result) {
      uint64_t operands[] = {input, result};
      collective({call.op, call.batch, operands});
    });
  };
}

void LibraryOps::warmUp() {
  if (prepared.empty())
    return;
  size_t trialBytes = 0;
  std::map<const Op *, std::vector<uint64_t>> trialOperands;
  for (auto [op, communicator] : prepared) {
    Layout layout;
    for (size_t bytes : boundOperands(*op))
      trialOperands[op].push_back(layout.add(bytes));
    trialBytes = std::max(trialBytes, layout.size());
  }

  Allocations memory(gpu);
  Address trial = memory.allocate(trialBytes);
  gpu.clear(trial, trialBytes);
  context.setup.bootstrap.barrier();
  try {
    for (auto [op, communicator] : prepared) {
      for (uint64_t &operand : trialOperands[op])
        operand += trial;
      // NCCL chooses its algorithm by size, and connects each on its own.
      constexpr int64_t kStep = 4;
      for (int64_t batch = op->maxBatch;; batch = (batch + kStep - 1) / kStep) {
        run({*op, batch, trialOperands[op].data()}, communicator);
        if (batch == 1 || !communicator)
          break;
      }
    }
    context.setup.bootstrap.barrier();
    context.monitor.awaitSetUp();
  } catch (const Error &error) {
    // Some ranks may be in a collective that others never join.
    context.monitor.halt(error.what());
    throw;
  }
  pieces = 0;
}

} // namespace commfuse::runtime::cuda
