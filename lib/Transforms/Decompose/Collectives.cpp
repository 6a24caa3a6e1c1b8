//===- Collectives.cpp - Gathers, scatters and all-to-alls ----------------===//

#include "Decompose.h"

using namespace mlir;
using namespace mlir::commfuse;
using sched::RunAttr;

/// Null if the members' parts of `tensor` along `axis` lie one after another.
static RunAttr describeRuns(Value tensor, std::optional<int64_t> axis,
                            int64_t members) {
  auto type = cast<RankedTensorType>(tensor.getType());
  if (!axis || hasContiguousParts(type, *axis))
    return nullptr;
  return RunAttr::get(
      tensor.getContext(),
      countElements(getLargestType(tensor).getShape().drop_front(*axis)) /
          members,
      ShapedType::isDynamicShape(type.getShape().drop_front(*axis)));
}

namespace {
class ChunkSchedules {
public:
  ChunkSchedules(ScheduleBuilder &b, PlainCollectiveOpInterface op,
                 bool withRuns)
      : b(b), op(op), chunk(op.getChunkType()),
        elementBytes(getElementBytes(chunk.getElementType())) {
    if (!withRuns)
      return;
    inputRun = describeRuns(op.getInput(), op.getSplitAxis(), b.members);
    resultRun = describeRuns(op.getResult(), op.getConcatAxis(), b.members);
  }

  void kernel() {
    Value channel =
        sched::ChannelOp::create(b, sched::Transport::Peer, "exchange",
                                 b.members * getSizeInBytes(chunk));
    Value input = b.buffer(0), result = b.buffer(1);
    std::optional<Reduction> reduction = op.getCombiner();
    b.step<sched::ChunkKernelOp>(
        channel, input, result, op.getKind(), chunk,
        reduction ? b.getAttr<ReductionAttr>(*reduction) : nullptr,
        /*collects=*/false, inputRun, resultRun);
  }

  void library() {
    Value input = b.buffer(0), result = b.buffer(1);
    if (!b.forGpu) {
      SmallVector<Value> runs;
      if (inputRun || resultRun)
        runs = {countElements(inputRun), countElements(resultRun)};
      return communicate(input, result).getRunsMutable().assign(runs);
    }
    // NCCL needs the chunks one after another.
    Value sent =
        inputRun ? b.temporary(b.members * getSizeInBytes(chunk)) : input;
    Value received =
        resultRun ? b.temporary(b.members * getSizeInBytes(chunk)) : result;
    if (inputRun)
      copyRuns(input, sent, inputRun, /*separates=*/true);
    communicate(sent, received);
    if (resultRun)
      copyRuns(result, received, resultRun, /*separates=*/false);
  }

private:
  sched::CollectiveOp communicate(Value input, Value result) {
    return b.collective(op.getKind(), input, result, countElements(nullptr),
                        chunk, op.getCombiner());
  }

  /// A null run is the whole chunk.
  Size countElements(RunAttr run) {
    if (!run)
      return b.extent(chunk.getNumElements());
    return run.getVaries() ? b.extent(run.getElements())
                           : b.constant(run.getElements());
  }

  void copyRuns(Value tensor, Value chunks, RunAttr run, bool separates) {
    Size length = countElements(run) * elementBytes,
         whole = b.extent(getSizeInBytes(chunk));
    Size pitch = length * b.members, rows = whole / length;
    b.forEach(0, b.members, [&](Size member) {
      Value apart = b.offset(tensor, member * length),
            together = b.offset(chunks, member * whole);
      if (separates)
        b.copyRows(apart, pitch, together, length, length, rows);
      else
        b.copyRows(together, length, apart, pitch, length, rows);
    });
  }

  ScheduleBuilder &b;
  PlainCollectiveOpInterface op;
  RankedTensorType chunk;
  int64_t elementBytes;
  RunAttr inputRun, resultRun;
};
} // namespace

void mlir::commfuse::addPeerAndLibrary(ScheduleBuilder &b, bool peer,
                                       function_ref<void()> overPeers,
                                       function_ref<void()> inLibrary) {
  bool hasPeers = b.forGpu && b.fitsChannel() && b.members > 1;
  if (hasPeers && peer)
    b.alternative("peer", overPeers);
  b.alternative("library", inLibrary);
  if (hasPeers && !peer)
    b.alternative("peer", overPeers);
}

void mlir::commfuse::decompose(ScheduleBuilder &b,
                               PlainCollectiveOpInterface op, bool peer) {
  if (op.listSources().empty()) {
    ChunkSchedules schedules(b, op, takesRuns(op, b.forGpu, peer));
    addPeerAndLibrary(
        b, peer, [&] { schedules.kernel(); }, [&] { schedules.library(); });
  } else {
    decomposePermute(b, op, peer);
  }
  if (!getRivals(op).empty())
    b.markRivals();
}

void mlir::commfuse::decomposeExchange(ScheduleBuilder &b, ArrayAttr tables,
                                       bool peer) {
  auto exchange = [&](Value channel) {
    b.step<sched::ExchangeOp>(channel, b.getArguments(), tables,
                              /*direct=*/nullptr, /*kernels=*/nullptr);
  };
  // These differ in the flags that move in each epoch. The runtime lays out
  // their data area.
  StringRef name = tables.empty() ? "vote"
                   : b.getArguments().size() > 2 * tables.size()
                       ? "counted_tables"
                       : "fixed_tables";
  addPeerAndLibrary(
      b, peer,
      [&] {
        exchange(sched::ChannelOp::create(b, sched::Transport::Peer, name,
                                          /*bytes=*/0));
      },
      [&] { exchange(Value()); });
}
