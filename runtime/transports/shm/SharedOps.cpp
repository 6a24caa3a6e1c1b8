//===- SharedOps.cpp - Collectives and GEMMs on the CPU -------------------===//
//
// A slot holds the members' inputs side by side, each with its chunks in order.
//
//===----------------------------------------------------------------------===//

#include "transports/shm/SharedOps.h"

#include "transports/shm/AllReduce.h"
#include "devices/cpu/Arithmetic.h"
#include "devices/cpu/Chunk.h"

#include <functional>

namespace commfuse::runtime::cpu {
namespace {

Chunk findInSlot(const OpCall &call, std::byte *slot, size_t sender,
                 size_t receiver) {
  size_t within = call.op.scatters() ? receiver * call.chunkBytes() : 0;
  return {slot + sender * call.inputBytes() + within, call.chunkBytes()};
}

} // namespace

size_t slotBytesFor(const Op &op) {
  if (op.kind == OpKind::AllReduce)
    return AllReduce::slotBytesFor(op);
  if (op.kind == OpKind::AllToAllV)
    return TableExchange::slotBytesFor(op);
  return multiplySizes(op.inputBytes(), op.groupSize());
}

void GroupOps::run(const OpCall &call) {
  finishPending();
  if (call.op.kind == OpKind::AllGatherGemm)
    return allGatherGemm(call);
  if (call.op.kind == OpKind::GemmReduceScatter)
    return gemmReduceScatter(call);
  start(call);
  if (!call.op.isAsync)
    return finish(call);
  pendingOperands.resize(call.op.operandCount);
  for (size_t i = 0; i < pendingOperands.size(); ++i)
    pendingOperands[i] = call.peek(i);
  pending.emplace(call.op, call.batch, pendingOperands.data());
}

void GroupOps::wait(const Op &op) {
  if (pending && &pending->op == &op)
    finishPending();
}

void GroupOps::finishPending() {
  if (pending)
    finish(*pending);
  pending.reset();
}

void ChannelOps::start(const OpCall &call) {
  if (call.op.kind == OpKind::AllReduce)
    return AllReduce(call, channel, remote, sources).start();
  if (call.op.kind == OpKind::AllToAllV) {
    tables.pack(call, channel.group, channel.nextSlot(), channel.nextShift());
    return channel.announce(call);
  }
  size_t index = channel.group.index;
  for (size_t receiver = 0; receiver < sources.size(); ++receiver) {
    if (receiver == index)
      continue;
    copy(findInSlot(call, channel.nextSlot(), index, receiver),
         findInInput(call, receiver), call.chunkBytes());
    // All receivers read the one chunk of an all-gather.
    if (!call.op.scatters())
      break;
  }
  channel.announce(call);
}

void ChannelOps::finish(const OpCall &call) {
  const Op &op = call.op;
  if (op.kind == OpKind::AllReduce)
    return AllReduce(call, channel, remote, sources).finish();
  channel.await(call);
  if (op.kind == OpKind::AllToAllV) {
    tables.unpack(call, channel.group, channel.slot(), channel.shift());
    if (tables.readsRemotely(op))
      channel.exchange(call);
    return;
  }
  size_t index = channel.group.index, chunkBytes = call.chunkBytes();
  auto findChunkOf = [&](size_t sender) {
    return sender == index ? findInInput(call, index)
                           : findInSlot(call, channel.slot(), sender, index);
  };
  Address result = call.peek(1);
  if (op.joins()) {
    for (size_t sender = 0; sender < sources.size(); ++sender)
      copy(findChunk(call, result, op.resultRun, sender), findChunkOf(sender),
           chunkBytes);
    return;
  }
  size_t runBytes = call.runBytes(op.inputRun);
  for (size_t offset = 0; offset < chunkBytes; offset += runBytes) {
    for (size_t sender = 0; sender < sources.size(); ++sender)
      sources[sender] = findChunkOf(sender).from(offset).data();
    reduce(op.type, op.reduction, sources, toPointer(result + offset),
           runBytes / sizeOf(op.type));
  }
}

/// The slot is the gathered lhs, so each weight takes one whole GEMM. Parts
/// that overlapped with the gather would lose more in rate than they hide.
void ChannelOps::allGatherGemm(OpCall call) {
  size_t chunkBytes = call.chunkBytes();
  std::byte *gathered = channel.nextSlot();
  std::memcpy(gathered + channel.group.index * chunkBytes,
              toPointer(call.take()), chunkBytes);
  channel.exchange(call);
  for (const GemmShape &shape : call.op.gemms)
    gemms.run(call.scale(shape), call.takeGemm(toAddress(gathered), shape));
  if (call.op.returnsGathered)
    std::memcpy(toPointer(call.take()), gathered, sources.size() * chunkBytes);
}

void ChannelOps::gemmReduceScatter(OpCall call) {
  const Op &op = call.op;
  size_t index = channel.group.index;
  Address result = call.takeTerms(
      toAddress(findInSlot(call, channel.nextSlot(), index, 0).start),
      std::bind_front(&Gemms::run, &gemms));
  channel.exchange(call);
  for (size_t sender = 0; sender < sources.size(); ++sender)
    sources[sender] = findInSlot(call, channel.slot(), sender, index).start;
  reduce(op.type, op.reduction, sources, toPointer(result),
         call.chunkElements());
}

} // namespace commfuse::runtime::cpu
