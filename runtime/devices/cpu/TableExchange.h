//===- TableExchange.h - Many tables in one epoch ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_TABLEEXCHANGE_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_TABLEEXCHANGE_H

#include "core/Faults.h"
#include "transports/shm/RemoteMemory.h"

#include <span>

namespace commfuse::runtime::cpu {

/// Runs the `all_to_all_v` ops of one channel. A member's part of the slot
/// holds its header, the offset of its message to each member, and those
/// messages. So counts and rows take one announcement together.
class TableExchange {
public:
  static size_t slotBytesFor(const Op &op);

  /// Whether it has rows that are best read straight from their sender's input.
  static bool gainsFromRemoteMemory(const Op &op);

  /// `fault` is the rank's word. `remote` is null unless all members are within
  /// its reach.
  TableExchange(const Manifest &manifest, uint64_t &fault,
                const RemoteMemory *remote = nullptr)
      : manifest(manifest), fault(fault), remote(remote) {}

  /// If so, an input must stay as it is until all members have unpacked.
  bool readsRemotely(const Op &op) const {
    return remote && gainsFromRemoteMemory(op);
  }

  /// Writes this member's part of `slot`, whose parts are rotated by `shift`.
  void pack(const OpCall &call, const Membership &group, std::byte *slot,
            size_t shift = 0);
  /// Needs every member's head, and its message to this one. Throws if there
  /// was bad input and all ranks now know of it.
  void unpack(const OpCall &call, const Membership &group, std::byte *slot,
              size_t shift = 0);

  /// A head is a member's header and offsets.
  static size_t headBytesFor(const Op &op);
  static std::byte *findHead(const Op &op, std::byte *slot, size_t member);
  /// These two need all heads. Votes have no messages, nor has bad input.
  static bool hasMessages(const OpCall &call, const Membership &group,
                          std::byte *slot);
  static std::span<std::byte> findMessage(const OpCall &call,
                                          const Membership &group,
                                          std::byte *slot, size_t sender,
                                          size_t receiver);

private:
  /// Whether a message holds only the address of these rows.
  bool staysInInput(const abi::ExchangePart &part, size_t bytes) const;

  const Manifest &manifest;
  uint64_t &fault;
  const RemoteMemory *remote;
  /// For each part: how far its input or result has been passed, and where this
  /// member's own rows begin in its input.
  std::vector<size_t> passed, own;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_TABLEEXCHANGE_H
