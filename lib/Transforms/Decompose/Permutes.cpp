//===- Permutes.cpp - Permutes and broadcasts -----------------------------===//

#include "Decompose.h"

using namespace mlir;
using namespace mlir::commfuse;
using sched::Transport;

namespace {
/// A rank's roles follow from two tables, since all ranks run one schedule.
class PermuteSchedules {
public:
  PermuteSchedules(ScheduleBuilder &b, PlainCollectiveOpInterface op)
      : b(b), op(op), sources(op.listSources()), targets(b.members, -1),
        mostBytes(getSizeInBytes(op.getChunkType())) {
    for (auto [member, source] : llvm::enumerate(sources))
      if (source >= 0 && std::cmp_not_equal(source, member))
        targets[source] = member;
  }

  void library() {
    RankedTensorType chunk = op.getChunkType();
    sched::CollectiveOp call =
        b.collective(op.getKind(), b.buffer(0), b.buffer(1),
                     b.extent(chunk.getNumElements()), chunk, std::nullopt);
    if (isBroadcast())
      return call.setRoot(sources.front());
    call.setSources(sources);
    clearWithoutSource();
  }

  void overPeers() {
    // Only the flags of these pairs move, so each pattern has a channel.
    std::string name = stringifyCollectiveKind(op.getKind()).str();
    for (int64_t source : sources)
      name += "_" + std::to_string(source);
    Value channel =
        sched::ChannelOp::create(b, Transport::Peer, name, mostBytes);
    Size stride = b.constant(0);
    b.step<sched::AcquireOp>(channel);
    forEachTarget([&](Size target) {
      b.step<sched::PutOp>(channel, b.buffer(0), stride, b.extent(mostBytes),
                           target);
      b.step<sched::SignalOp>(channel, target);
    });
    receive(channel, stride, [&](Size source) {
      b.step<sched::WaitOp>(channel, SmallVector<Value>{source, source});
    });
    b.step<sched::ReleaseOp>(channel);
  }

  /// All members signal each other, so that ranks which are out of step find
  /// out.
  void onCpus(Transport transport) {
    Value channel = b.hostChannel(transport, op.getKind(), mostBytes,
                                  isBroadcast() ? 1 : b.members);
    Size bytes = b.extent(mostBytes),
         stride = isBroadcast() ? b.constant(0) : bytes;
    auto put = [&](Value target) {
      b.step<sched::PutOp>(channel, b.buffer(0), stride, bytes, target);
    };
    if (isBroadcast())
      b.when(b.member().equals(sources.front()), [&] { put(Value()); });
    else
      forEachTarget([&](Size target) {
        put(transport == Transport::Network ? Value(target) : Value());
      });
    b.step<sched::SignalOp>(channel, Value());
    b.step<sched::WaitOp>(channel, ValueRange());
    receive(channel, stride, [](Size) {});
  }

private:
  bool isBroadcast() { return op.getKind() == CollectiveKind::Broadcast; }

  /// Runs `body` where `holds` for this rank's place.
  void where(function_ref<bool(int64_t)> holds, function_ref<void()> body) {
    auto table = llvm::map_to_vector(
        llvm::seq(b.members),
        [&](int64_t member) -> int64_t { return holds(member); });
    if (!llvm::all_equal(table))
      b.when(b.lookUp(table).equals(1), body);
    else if (table.front())
      body();
  }

  /// This rank's entry. As a distance, a ring's is one constant.
  Size findPartner(ArrayRef<int64_t> partners) {
    if (isBroadcast())
      return b.constant(sources.front());
    auto distances =
        llvm::map_to_vector(llvm::seq(b.members), [&](int64_t member) {
          return partners[member] < 0
                     ? 0
                     : (partners[member] + b.members - member) % b.members;
        });
    return (b.member() + b.lookUp(distances)) % b.members;
  }

  void forEachTarget(function_ref<void(Size)> body) {
    where([&](int64_t member) { return targets[member] >= 0; },
          [&] {
            if (!isBroadcast())
              return body(findPartner(targets));
            b.forEach(1, b.members, [&](Size step) {
              body((b.member() + step) % b.members);
            });
          });
  }

  void receive(Value channel, Size stride, function_ref<void(Size)> wait) {
    Size bytes = b.extent(mostBytes);
    where(
        [&](int64_t member) {
          return sources[member] >= 0 && sources[member] != member;
        },
        [&] {
          Size source = findPartner(sources);
          wait(source);
          Value inbox = sched::InboxOp::create(b, channel, source, stride);
          b.copy(inbox, b.buffer(1), bytes);
        });
    where([&](int64_t member) { return sources[member] == member; },
          [&] {
            Value input = b.buffer(0);
            b.copy(input, b.buffer(1), bytes);
          });
    clearWithoutSource();
  }

  void clearWithoutSource() {
    where([&](int64_t member) { return sources[member] < 0; },
          [&] { b.step<sched::ClearOp>(b.buffer(1), b.extent(mostBytes)); });
  }

  ScheduleBuilder &b;
  PlainCollectiveOpInterface op;
  /// By member, or -1. Of a broadcast's targets, only the root's is not -1.
  SmallVector<int64_t> sources, targets;
  int64_t mostBytes;
};
} // namespace

void mlir::commfuse::decomposePermute(ScheduleBuilder &b,
                                      PlainCollectiveOpInterface op,
                                      bool peer) {
  PermuteSchedules schedules(b, op);
  if (b.forGpu)
    return addPeerAndLibrary(
        b, peer, [&] { schedules.overPeers(); }, [&] { schedules.library(); });
  b.alternative("shared memory", [&] { schedules.onCpus(Transport::Shared); });
  b.alternative("network", [&] { schedules.onCpus(Transport::Network); });
}
