//===- SharedOps.cpp - The primitives over shared memory ------------------===//
//
// In a collective, a slot holds the members' inputs side by side, each with its
// chunks in order.
//
//===----------------------------------------------------------------------===//

#include "transports/shm/SharedOps.h"

#include "devices/cpu/Arithmetic.h"
#include "devices/cpu/Chunk.h"
#include "transports/shm/AllReduce.h"

namespace commfuse::runtime::cpu {

static Chunk findInSlot(const CollectiveCall &call, std::byte *slot,
                        size_t sender, size_t receiver) {
  size_t place =
      scatters(call.spec) ? sender * call.op.groupSize() + receiver : sender;
  return {slot + place * call.chunkBytes, call.chunkBytes};
}

size_t SharedOps::slotBytesFor(const Op &op,
                               const schema::Alternative &alternative) {
  size_t most = op.exchange ? TableExchange::slotBytesFor(op) : 0;
  if (alternative.channel)
    most = std::max(most, alternative.channel->bytes);
  for (const schema::Step &step : alternative.steps) {
    const auto *collective = std::get_if<schema::Collective>(&step.primitive);
    if (!collective)
      continue;
    size_t chunks =
        op.groupSize() * (scatters(*collective) ? op.groupSize() : 1);
    most = std::max(
        most, collective->pattern == schema::Pattern::AllReduce
                  ? AllReduce::slotBytesFor(op, *collective)
                  : multiplySizes(findMostChunkBytes(*collective), chunks));
  }
  return most;
}

bool SharedOps::gainsFromRemoteMemory(const Op &op,
                                      const schema::Alternative &alternative) {
  if (op.exchange)
    return TableExchange::gainsFromRemoteMemory(op);
  const auto *collective = findStep<schema::Collective>(alternative);
  return collective && collective->pattern == schema::Pattern::AllReduce &&
         AllReduce::readsRemotely(op, *collective,
                                  findMostChunkBytes(*collective));
}

void SharedOps::startCollective(const CollectiveCall &call) {
  if (call.spec.pattern == schema::Pattern::AllReduce)
    return AllReduce(call, channel, remote, sources).start();
  size_t index = channel.group.index;
  for (size_t receiver = 0; receiver < sources.size(); ++receiver) {
    if (receiver == index)
      continue;
    copy(findInSlot(call, channel.nextSlot(), index, receiver),
         findInInput(call, receiver), call.chunkBytes);
    // All receivers read the one chunk of an all-gather.
    if (!scatters(call.spec))
      break;
  }
  channel.announce(call);
}

void SharedOps::finishCollective(const CollectiveCall &call) {
  const schema::Collective &spec = call.spec;
  if (spec.pattern == schema::Pattern::AllReduce)
    return AllReduce(call, channel, remote, sources).finish();
  channel.await(call);
  size_t index = channel.group.index;
  auto findChunkOf = [&](size_t sender) {
    return sender == index ? findInInput(call, index)
                           : findInSlot(call, channel.slot(), sender, index);
  };
  if (!reduces(spec)) {
    for (size_t sender = 0; sender < sources.size(); ++sender)
      copy(findInResult(call, sender), findChunkOf(sender), call.chunkBytes);
    return;
  }
  size_t runBytes = call.inputRunBytes();
  for (size_t offset = 0; offset < call.chunkBytes; offset += runBytes) {
    for (size_t sender = 0; sender < sources.size(); ++sender)
      sources[sender] = findChunkOf(sender).from(offset).data();
    reduce(spec.type, spec.reduction, sources,
           toPointer(call.result() + offset), runBytes / sizeOf(spec.type));
  }
}

void SharedOps::startExchange(const OpCall &call) {
  tables.pack(call, channel.group, channel.nextSlot(), channel.nextShift());
  channel.announce(call);
}

void SharedOps::finishExchange(const OpCall &call) {
  channel.await(call);
  tables.unpack(call, channel.group, channel.slot(), channel.shift());
  if (tables.readsRemotely(call.op))
    channel.exchange(call);
}

} // namespace commfuse::runtime::cpu
