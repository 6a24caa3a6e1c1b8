//===- NetworkOps.cpp - The ops of a group that spans hosts ---------------===//

#include "transports/mpi/NetworkOps.h"

#include "devices/cpu/Arithmetic.h"
#include "devices/cpu/Chunk.h"

namespace commfuse::runtime::cpu {
namespace {

/// Up to here, sending a whole tensor to each member beats a second round.
constexpr size_t kMostOneShotBytes = 64 << 10;

/// In bytes of an all-reduce's parts, taken as one tensor.
struct Range {
  size_t begin, length;
};

bool takesTwoRounds(const OpCall &call) {
  size_t members = call.op.groupSize();
  return members > 2 && call.chunkBytes() * (members - 1) > kMostOneShotBytes;
}

/// What `member` reduces.
Range sliceOf(const OpCall &call, size_t member) {
  size_t bytes = call.chunkBytes(), members = call.op.groupSize();
  if (!takesTwoRounds(call))
    return {0, bytes};
  size_t length = alignUp((bytes + members - 1) / members, sizeof(double));
  size_t begin = std::min(member * length, bytes);
  return {begin, std::min(length, bytes - begin)};
}

size_t findMessageBytes(const Op &op) {
  if (op.kind == OpKind::AllToAllV)
    return TableExchange::headBytesFor(op);
  if (op.kind != OpKind::AllReduce)
    return op.chunkBytes();
  // A smaller batch may take one shot.
  return std::max(sliceOf({op, op.maxBatch, nullptr}, 0).length,
                  std::min(op.chunkBytes(), kMostOneShotBytes));
}

size_t findTableSlotBytes(const Op &op) {
  return op.kind == OpKind::AllToAllV ? TableExchange::slotBytesFor(op) : 0;
}

size_t findLargest(const Manifest &manifest, const Groups &groups,
                   size_t (*bytesFor)(const Op &)) {
  size_t largest = 0;
  for (const Op &op : manifest.ops) {
    if (op.groups != groups)
      continue;
    largest = std::max(largest, bytesFor(op));
    if (largest + 2 * Layout::kAlignment > mpi::Network::kMostBytes)
      fail(op.describe(), " needs a message of ", largest,
           " bytes, and MPI takes less than 16 GiB");
  }
  return largest;
}

/// The rows of one member.
GemmShape shrinkToChunk(GemmShape shape, size_t members) {
  shape.m /= members;
  return shape;
}

} // namespace

NetworkOps::NetworkOps(const RankSetup &setup, const Groups &groups, int tag,
                       mpi::Handle tableGroup, Gemms &gemms,
                       TableExchange tables)
    : channel(setup, {groups, setup.bootstrap.rank}, tag,
              findLargest(setup.program.manifest, groups, findMessageBytes)),
      gemms(gemms), sources(channel.group.size()), tables(std::move(tables)),
      tableGroup(tableGroup),
      tableMemory(channel.network.allocate(
          findLargest(setup.program.manifest, groups, findTableSlotBytes))),
      sent(channel.network, sources.size()),
      received(channel.network, sources.size()) {}

void NetworkOps::start(const OpCall &call) {
  channel.open(call);
  if (call.op.kind == OpKind::AllReduce)
    return startAllReduce(call);
  if (call.op.kind == OpKind::AllToAllV)
    return startTables(call);
  size_t bytes = call.chunkBytes();
  auto fill = [&](size_t box) {
    copy({channel.outbox(box), bytes}, findInInput(call, box), bytes);
  };
  if (!call.op.scatters()) {
    fill(channel.after(0));
    return channel.sendToAll(bytes);
  }
  for (int step = 1; step < channel.group.size(); ++step) {
    size_t member = channel.after(-step);
    fill(member);
    channel.send(member, member, bytes);
  }
  fill(channel.after(0));
}

void NetworkOps::finish(const OpCall &call) {
  const Op &op = call.op;
  if (op.kind == OpKind::AllReduce)
    return finishAllReduce(call);
  if (op.kind == OpKind::AllToAllV)
    return finishTables(call);
  size_t bytes = call.chunkBytes();
  if (!op.joins())
    return reduceMessages(op, toPointer(call.peek(1)), bytes);
  for (int step = 0; step < channel.group.size(); ++step) {
    size_t member = channel.after(step);
    copy(findChunk(call, call.peek(1), op.resultRun, member),
         {channel.receive(member), bytes}, bytes);
  }
  channel.close();
}

void NetworkOps::reduceMessages(const Op &op, std::byte *result, size_t bytes) {
  for (size_t member = 0; member < sources.size(); ++member)
    sources[member] = channel.receive(member);
  channel.close();
  reduce(op.type, op.reduction, sources, result, bytes / sizeOf(op.type));
}

void NetworkOps::startAllReduce(const OpCall &call) {
  for (int step = 1; step <= channel.group.size(); ++step) {
    size_t member = channel.after(-step);
    Range slice = sliceOf(call, member);
    forEachPart(
        call, slice.begin, slice.begin + slice.length,
        [&](size_t offset, size_t length, std::byte *input, std::byte *) {
          std::memcpy(channel.outbox(member) + offset - slice.begin, input,
                      length);
        });
    if (member != channel.after(0))
      channel.send(member, member, slice.length);
  }
}

void NetworkOps::finishAllReduce(const OpCall &call) {
  auto deliver = [&](Range slice, const std::byte *from) {
    forEachPart(
        call, slice.begin, slice.begin + slice.length,
        [&](size_t offset, size_t length, std::byte *, std::byte *result) {
          std::memcpy(result, from + offset - slice.begin, length);
        });
  };
  size_t index = channel.after(0);
  Range own = sliceOf(call, index);
  // The first round's messages have left, so any box but this member's is free.
  std::byte *sum = channel.outbox(channel.after(1));
  reduceMessages(call.op, sum, own.length);
  if (takesTwoRounds(call)) {
    channel.open(call);
    for (int step = 1; step < channel.group.size(); ++step)
      channel.send(channel.after(-step), channel.after(1), own.length);
  }
  deliver(own, sum);
  if (!takesTwoRounds(call))
    return;
  for (int step = 1; step < channel.group.size(); ++step) {
    size_t member = channel.after(step);
    deliver(sliceOf(call, member), channel.receive(member));
  }
  channel.close();
}

/// Waits for the others' counts, so that the rows can travel until `finish`.
void NetworkOps::startTables(const OpCall &call) {
  const Membership &group = channel.group;
  size_t headBytes = TableExchange::headBytesFor(call.op);
  auto headOf = [&](size_t member) {
    return TableExchange::findHead(call.op, tableSlot, member);
  };
  tables.pack(call, group, tableSlot);
  std::memcpy(channel.outbox(group.index), headOf(group.index), headBytes);
  channel.sendToAll(headBytes);
  for (int member = 0; member < group.size(); ++member)
    std::memcpy(headOf(member), channel.receive(member), headBytes);
  channel.close();
  if (!TableExchange::hasMessages(call, group, tableSlot))
    return;

  // MPI refuses one pointer for both directions.
  std::byte *outbox = headOf(group.index) + mpi::Network::kWordBytes;
  auto describe = [&](mpi::Network::Slices &slices, std::byte *base,
                      bool isSender) {
    for (int step = 1; step < group.size(); ++step) {
      size_t peer = channel.after(step), index = group.index;
      std::span message = TableExchange::findMessage(call, group, tableSlot,
                                                     isSender ? index : peer,
                                                     isSender ? peer : index);
      slices.counts[peer] = message.size() / mpi::Network::kWordBytes;
      slices.starts[peer] = (message.data() - base) / mpi::Network::kWordBytes;
    }
  };
  describe(sent, outbox, /*isSender=*/true);
  describe(received, tableSlot, /*isSender=*/false);
  tablesMoved =
      channel.network.allToAllV(tableGroup, outbox, sent, tableSlot, received);
}

void NetworkOps::finishTables(const OpCall &call) {
  channel.awaitAll(tablesMoved, call.op);
  // A late rank finds the first round's messages of one that has given up. It
  // must not go on to update its tables.
  if (call.op.exchange.parts.empty()) {
    channel.open(call);
    channel.sendToAll(0);
    for (int member = 0; member < channel.group.size(); ++member)
      channel.receive(member);
    channel.close();
  }
  tables.unpack(call, channel.group, tableSlot);
}

/// Each shard is multiplied as it arrives, beginning with this member's own.
void NetworkOps::allGatherGemm(OpCall call) {
  size_t bytes = call.chunkBytes(), members = sources.size();
  channel.open(call);
  std::memcpy(channel.outbox(channel.after(0)), toPointer(call.take()), bytes);
  channel.sendToAll(bytes);
  for (size_t step = 0; step < members; ++step) {
    size_t member = channel.after(step);
    std::byte *shard = channel.receive(member);
    OpCall rest = call;
    for (const GemmShape &largest : call.op.gemms) {
      GemmShape shape = shrinkToChunk(call.scale(largest), members);
      GemmOperands operands = rest.takeGemm(toAddress(shard), shape);
      operands.result += member * shape.resultBytes();
      gemms.run(shape, operands);
    }
    if (call.op.returnsGathered)
      std::memcpy(toPointer(rest.take() + member * bytes), shard, bytes);
  }
  channel.close();
}

/// Each member's rows leave as soon as they are done. This one's come last.
void NetworkOps::gemmReduceScatter(OpCall call) {
  size_t bytes = call.chunkBytes(), members = sources.size();
  channel.open(call);
  Address result = 0;
  for (int step = 1; step <= channel.group.size(); ++step) {
    size_t member = channel.after(-step);
    result = OpCall(call).takeTerms(
        toAddress(channel.outbox(member)),
        [&](const GemmShape &whole, GemmOperands operands) {
          GemmShape shape = shrinkToChunk(whole, members);
          operands.lhs += member * shape.lhsBytes();
          gemms.run(shape, operands);
        });
    if (member != channel.after(0))
      channel.send(member, member, bytes);
  }
  reduceMessages(call.op, toPointer(result), bytes);
}

} // namespace commfuse::runtime::cpu
