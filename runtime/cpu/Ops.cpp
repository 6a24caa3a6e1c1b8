//===- Ops.cpp - Collectives and GEMMs on the CPU -------------------------===//
//
// A slot holds the members' inputs side by side, in member order.
//
//===----------------------------------------------------------------------===//

#include "cpu/Ops.h"

#include "cpu/Arithmetic.h"

namespace commfuse::runtime::cpu {
namespace {

/// From here on, reading every input on every member costs more than a second
/// exchange does.
constexpr size_t kTwoStepBytes = 32 << 10;

/// One call of a communicating op.
class Collective {
public:
  Collective(OpCall call, Channel &channel, Gemms &gemms,
             std::span<const std::byte *> sources)
      : call(call), op(call.op), channel(channel), gemms(gemms),
        index(channel.group.index), size(channel.group.size()),
        chunkBytes(call.chunkBytes()), inputBytes(call.inputBytes()),
        sources(sources) {}

  void run() {
    const std::byte *input = toPointer(call.take());
    if (op.kind == OpKind::AllGatherGemm)
      return allGatherGemm(input);
    if (op.kind == OpKind::GemmReduceScatter)
      return gemmReduceScatter(input);

    std::byte *result = toPointer(call.take());
    if (op.kind == OpKind::AllReduce && size > 2 && chunkBytes >= kTwoStepBytes)
      return allReduceInTwoSteps(input, result);
    size_t ownStart = op.scatters() ? index * chunkBytes : 0;
    share(input, ownStart, op.scatters() ? ownStart + chunkBytes : 0);
    if (!op.joins())
      return reduce(op.type, op.reduction, sources, result,
                    call.chunkElements());
    for (size_t member = 0; member < size; ++member)
      std::memcpy(result + member * chunkBytes, sources[member], chunkBytes);
  }

private:
  std::byte *ownPart() const { return channel.nextSlot() + index * inputBytes; }

  /// Exchanges, and points `sources` at byte `start` of each member's input.
  void exchange(size_t start) {
    for (size_t member = 0; member < size; ++member)
      sources[member] = channel.nextSlot() + member * inputBytes + start;
    channel.exchange(call);
  }

  /// Like `exchange`, after copying all of `input` but the range from `start`
  /// to `end`, which no other member reads.
  void share(const std::byte *input, size_t start, size_t end) {
    std::memcpy(ownPart(), input, start);
    std::memcpy(ownPart() + end, input + end, inputBytes - end);
    exchange(start);
    sources[index] = input + start;
  }

  /// Each member reduces one slice, and then all gather the slices. The bits
  /// are the same as in one step.
  void allReduceInTwoSteps(const std::byte *input, std::byte *result) {
    size_t sliceBytes = alignUp(chunkBytes / size + 1, Layout::kAlignment);
    size_t start = std::min(index * sliceBytes, chunkBytes);
    size_t end = std::min(start + sliceBytes, chunkBytes);
    share(input, start, end);
    std::byte *reduced = channel.nextSlot();
    reduce(op.type, op.reduction, sources, reduced + start,
           (end - start) / sizeOf(op.type));
    channel.exchange(call);
    std::memcpy(result, reduced, chunkBytes);
  }

  /// The slot is the gathered lhs, so each weight takes one whole GEMM. Parts
  /// that overlapped with the gather would lose more in rate than they hide.
  void allGatherGemm(const std::byte *shard) {
    std::byte *gathered = channel.nextSlot();
    std::memcpy(ownPart(), shard, chunkBytes);
    channel.exchange(call);
    for (const GemmShape &shape : op.gemms)
      gemms.run(call.scale(shape), call.takeGemm(toAddress(gathered), shape));
    if (op.returnsGathered)
      std::memcpy(toPointer(call.take()), gathered, size * chunkBytes);
  }

  void gemmReduceScatter(const std::byte *lhs) {
    GemmShape shape = call.scale(op.gemms.front());
    GemmOperands gemm = call.takeGemm(toAddress(lhs), shape);
    Address result = std::exchange(gemm.result, toAddress(ownPart()));
    gemms.run(shape, gemm);
    exchange(index * chunkBytes);
    reduce(op.type, op.reduction, sources, toPointer(result),
           call.chunkElements());
  }

  OpCall call;
  const Op &op;
  Channel &channel;
  Gemms &gemms;
  size_t index, size, chunkBytes, inputBytes;
  /// The chunk of each member that is meant for this one.
  std::span<const std::byte *> sources;
};

} // namespace

size_t slotBytesFor(const Op &op) {
  return multiplySizes(op.inputBytes(), op.groupSize());
}

PreparedOp prepareOp(const Op &op, Channel *channel, Gemms &gemms) {
  for (const GemmShape &shape : op.gemms)
    gemms.prepare(shape);
  if (channel)
    return [channel, &gemms,
            sources = std::vector<const std::byte *>(op.groupSize())](
               OpCall call) mutable {
      Collective(call, *channel, gemms, sources).run();
    };
  return [&gemms](OpCall call) {
    GemmShape shape = call.scale(call.op.gemms.front());
    Address lhs = call.take();
    gemms.run(shape, call.takeGemm(lhs, shape));
  };
}

} // namespace commfuse::runtime::cpu
