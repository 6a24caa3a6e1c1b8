//===- TableExchange.h - Many tables in one epoch ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_TABLEEXCHANGE_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_TABLEEXCHANGE_H

#include "core/Faults.h"

#include <span>

namespace commfuse::runtime::cpu {

/// Runs the `all_to_all_v` ops of one channel. A member's part of the slot
/// holds its header, the offset of its message to each member, and those
/// messages. So counts and rows take one announcement together.
class TableExchange {
public:
  static size_t slotBytesFor(const Op &op);

  /// From here on, a table's rows for one member stay out of the message, if
  /// the transport can stream them.
  static constexpr size_t kStreamedBytes = 64 << 10;

  /// `fault` is the rank's word.
  TableExchange(const Manifest &manifest, uint64_t &fault, bool streams = false)
      : manifest(manifest), fault(fault), streams(streams) {}

  /// Such rows for or from one member, as one run of bytes.
  class Stream {
  public:
    void clear() { pieces.clear(), next = 0; }
    void add(std::span<std::byte> rows) { pieces.push_back(rows); }
    /// Calls fn(rows, offset, bytes) for the pieces of the next `most` bytes.
    template <typename Fn>
    void take(size_t most, Fn fn) {
      for (size_t done = 0, bytes; done < most && next < pieces.size();
           done += bytes) {
        std::span<std::byte> &rows = pieces[next];
        bytes = std::min(most - done, rows.size());
        fn(rows.data(), done, bytes);
        rows = rows.subspan(bytes);
        next += rows.empty();
      }
    }

  private:
    std::vector<std::span<std::byte>> pieces;
    size_t next = 0;
  };

  /// By member. These are for the transport to carry after `unpack`.
  std::vector<Stream> sent, received;
  /// In bytes, between any two members.
  size_t getLongestStream() const { return longestStream; }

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
  bool isStreamed(const abi::ExchangePart &part, size_t bytes) const;

  const Manifest &manifest;
  uint64_t &fault;
  bool streams;
  size_t longestStream = 0;
  /// For each part: how far its input or result has been passed, and where this
  /// member's own rows begin in its input.
  std::vector<size_t> passed, own;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_TABLEEXCHANGE_H
