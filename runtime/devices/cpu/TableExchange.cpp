//===- TableExchange.cpp - Many tables in one epoch -----------------------===//

#include "devices/cpu/TableExchange.h"

#include "commfuse-rt/ProgramAbi.h"
#include "core/Sizes.h"
#include "devices/cpu/Chunk.h"
#include "devices/cpu/ResultWriter.h"

namespace commfuse::runtime::cpu {
namespace {

constexpr size_t kLineBytes = 64;

size_t findFirstMessage(const Op &op) {
  return alignUp(op.exchange->headerBytes + op.groupSize() * sizeof(size_t),
                 kLineBytes);
}

size_t getSenderBytes(const Op &op) {
  return alignUp(findFirstMessage(op) + op.exchange->mostSentBytes,
                 Layout::kAlignment);
}

size_t &getMessageOffset(const Op &op, std::byte *sent, size_t receiver) {
  return reinterpret_cast<size_t *>(sent + op.exchange->headerBytes)[receiver];
}

uint32_t sumCounts(const abi::CountedTable &table, Address counts,
                   size_t member) {
  size_t first = table.isShared ? 0 : member * table.countsPerMember;
  uint64_t total = 0;
  for (size_t i = 0; i < table.countsPerMember; ++i) {
    int64_t count = loadIndex(counts, table.countBytes, first + i);
    if (count < 0)
      return abi::kNegative;
    total += std::min<int64_t>(count, abi::kTooMany);
  }
  return std::min<uint64_t>(total, abi::kTooMany);
}

/// `member`'s rows in a tensor, which start at `offset` unless it has runs.
Chunk findRows(const OpCall &call, size_t operand, abi::ScaledBytes run,
               size_t member, size_t offset, size_t bytes) {
  if (size_t runBytes = bytesAt(run, call.batch))
    return {call[operand], runBytes, member, call.op.groupSize()};
  return {toPointer(call[operand] + offset), bytes};
}

} // namespace

size_t TableExchange::slotBytesFor(const Op &op) {
  return multiplySizes(getSenderBytes(op), op.groupSize());
}

bool TableExchange::isStreamed(const abi::ExchangePart &part,
                               size_t bytes) const {
  return streams && bytes >= kStreamedBytes && bytesAt(part.inputRun, 1) == 0 &&
         bytesAt(part.resultRun, 1) == 0;
}

size_t TableExchange::headBytesFor(const Op &op) {
  return findFirstMessage(op);
}

std::byte *TableExchange::findHead(const Op &op, std::byte *slot,
                                   size_t member) {
  return slot + member * getSenderBytes(op);
}

bool TableExchange::hasMessages(const OpCall &call, const Membership &group,
                                std::byte *slot) {
  const Op &op = call.op;
  return !op.exchange->parts.empty() &&
         (!op.exchange->hasHeaders() ||
          Headers(op, group.members, slot, getSenderBytes(op)).findFault() ==
              0);
}

std::span<std::byte> TableExchange::findMessage(const OpCall &call,
                                                const Membership &group,
                                                std::byte *slot, size_t sender,
                                                size_t receiver) {
  const Op &op = call.op;
  Headers headers(op, group.members, slot, getSenderBytes(op));
  size_t bytes = 0;
  for (const abi::ExchangePart &part : op.exchange->parts)
    bytes += alignUp(headers.bytes(part, call.batch, sender, receiver),
                     abi::kTensorAlignment);
  std::byte *sent = findHead(op, slot, sender);
  return {sent + getMessageOffset(op, sent, receiver), bytes};
}

void TableExchange::pack(const OpCall &call, const Membership &group,
                         std::byte *slot, size_t shift) {
  const Op &op = call.op;
  const auto &parts = op.exchange->parts;
  size_t index = group.index, members = group.size();
  Headers headers(op, group.members, slot, getSenderBytes(op), shift);
  if (op.exchange->hasHeaders()) {
    headers.of(index) = {fault, static_cast<uint64_t>(call.batch)};
    for (size_t table = 0;
         const abi::CountedTable &spec : op.exchange->tables) {
      for (size_t receiver = 0; receiver < members; ++receiver)
        headers.rows(table, index, receiver) =
            sumCounts(spec, call[spec.counts], receiver);
      ++table;
    }
    if (headers.findFaultOf(index) != 0)
      return;
  }

  std::byte *head = headers.find(index);
  size_t end = findFirstMessage(op);
  passed.assign(parts.size(), 0);
  sent.resize(members);
  for (size_t receiver = 0; receiver < members; ++receiver) {
    getMessageOffset(op, head, receiver) = end;
    sent[receiver].clear();
    if (receiver == index)
      own = passed;
    for (size_t i = 0; i < parts.size(); ++i) {
      size_t bytes = headers.bytes(parts[i], call.batch, index, receiver);
      if (receiver != index && isStreamed(parts[i], bytes)) {
        sent[receiver].add({toPointer(call[i] + passed[i]), bytes});
      } else if (receiver != index) {
        copy({head + end, bytes},
             findRows(call, i, parts[i].inputRun, receiver, passed[i], bytes),
             bytes);
        end += alignUp(bytes, abi::kTensorAlignment);
      }
      passed[i] += parts[i].isShared ? 0 : bytes;
    }
  }
}

void TableExchange::unpack(const OpCall &call, const Membership &group,
                           std::byte *slot, size_t shift) {
  const Op &op = call.op;
  const auto &parts = op.exchange->parts;
  size_t index = group.index, members = group.size();
  Headers headers(op, group.members, slot, getSenderBytes(op), shift);
  uint64_t found = op.exchange->hasHeaders() ? headers.findFault() : 0;
  fault = std::max(fault, found);
  if (op.groups.size() == 1)
    checkFault(found, manifest);

  size_t footprint = longestStream = 0;
  if (streams && found == 0 &&
      op.exchange->mostMessageBytes >= kStreamedBytes) {
    for (size_t sender = 0; sender < members; ++sender) {
      for (size_t receiver = 0; receiver < members; ++receiver) {
        size_t stream = 0;
        for (const abi::ExchangePart &part : parts) {
          size_t bytes = headers.bytes(part, call.batch, sender, receiver);
          stream += sender != receiver && isStreamed(part, bytes) ? bytes : 0;
          footprint += 2 * bytes;
        }
        longestStream = std::max(longestStream, stream);
      }
    }
  }

  passed.assign(parts.size(), 0);
  received.resize(members);
  for (size_t sender = 0; sender < members && found == 0; ++sender) {
    std::byte *head = headers.find(sender);
    std::byte *next = head + getMessageOffset(op, head, index);
    received[sender].clear();
    for (size_t i = 0; i < parts.size(); ++i) {
      size_t bytes = headers.bytes(parts[i], call.batch, sender, index);
      Chunk to = findRows(call, parts.size() + i, parts[i].resultRun, sender,
                          passed[i], bytes);
      if (sender == index) {
        copy(to, findRows(call, i, parts[i].inputRun, index, own[i], bytes),
             bytes);
      } else if (isStreamed(parts[i], bytes)) {
        received[sender].add({to.start, bytes});
      } else {
        copy(to, {next, bytes}, bytes);
        next += alignUp(bytes, abi::kTensorAlignment);
      }
      passed[i] += bytes;
    }
  }
  // Nobody reads the spare rows, so they keep out of the caches much earlier.
  constexpr size_t kEarlier = 8;
  ResultWriter spare(kEarlier * footprint);
  for (size_t i = 0; i < parts.size(); ++i)
    spare.clear(toPointer(call[parts.size() + i] + passed[i]),
                parts[i].capacity * bytesAt(parts[i].row, call.batch) -
                    passed[i]);
}

} // namespace commfuse::runtime::cpu
