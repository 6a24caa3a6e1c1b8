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

/// What one member streams to one other in an epoch. All of them stay in the
/// caches.
static size_t findPieceBytes(const Op &op) {
  constexpr size_t kSentBytes = 512 << 10, kLeast = 16 << 10;
  if (op.exchange->mostMessageBytes < TableExchange::kStreamedBytes)
    return 0;
  return std::clamp(
      std::bit_floor(kSentBytes / std::max<size_t>(op.groupSize() - 1, 1)),
      kLeast, std::bit_ceil(op.exchange->mostMessageBytes));
}

size_t SharedOps::slotBytesFor(const Op &op,
                               const schema::Alternative &alternative) {
  size_t most =
      op.exchange
          ? std::max(TableExchange::slotBytesFor(op),
                     op.groupSize() * op.groupSize() * findPieceBytes(op))
          : 0;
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

void SharedOps::startCollective(const CollectiveCall &call) {
  if (call.spec.pattern == schema::Pattern::AllReduce)
    return AllReduce(call, channel, sources).start();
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
    return AllReduce(call, channel, sources).finish();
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
  if (tables.getLongestStream() != 0)
    streamRows(call);
}

void SharedOps::streamRows(const OpCall &call) {
  size_t members = sources.size(), index = channel.group.index,
         piece = findPieceBytes(call.op);
  // The two members of a pair swap places, so each writes the lines that it has
  // read last.
  auto locate = [&](std::byte *slot, uint32_t epoch, size_t sender,
                    size_t receiver) {
    return slot + (epoch / 2 % 2 ? sender * members + receiver
                                 : receiver * members + sender) *
                      piece;
  };
  for (size_t done = 0; done < tables.getLongestStream(); done += piece) {
    for (size_t peer = 0; peer < members; ++peer)
      tables.sent[peer].take(
          piece,
          [to = locate(channel.nextSlot(), channel.epoch() + 1, index, peer)](
              std::byte *rows, size_t offset, size_t bytes) {
            std::memcpy(to + offset, rows, bytes);
          });
    channel.exchange(call);
    for (size_t peer = 0; peer < members; ++peer)
      tables.received[peer].take(
          piece, [from = locate(channel.slot(), channel.epoch(), peer, index)](
                     std::byte *rows, size_t offset, size_t bytes) {
            std::memcpy(rows, from + offset, bytes);
          });
  }
}

} // namespace commfuse::runtime::cpu
