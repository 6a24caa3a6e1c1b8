//===- TableExchange.h - Many tables in one epoch ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CPU_TABLEEXCHANGE_H
#define COMMFUSE_RUNTIME_CPU_TABLEEXCHANGE_H

#include "core/Faults.h"
#include "cpu/Channel.h"

namespace commfuse::runtime::cpu {

/// Runs the `all_to_all_v` ops of one channel. A member's part of the slot
/// holds its header, the offset of its message to each member, and those
/// messages. So counts and rows take one announcement together.
class TableExchange {
public:
  static size_t slotBytesFor(const Op &op);

  /// `fault` is the rank's word.
  TableExchange(const Manifest &manifest, uint64_t &fault)
      : manifest(manifest), fault(fault) {}

  void start(const OpCall &call, Channel &channel);
  /// Throws if there was bad input and all ranks now know of it.
  void finish(const OpCall &call, Channel &channel);

private:
  const Manifest &manifest;
  uint64_t &fault;
  /// For each part: how far its input or result has been passed, and where this
  /// member's own rows begin in its input.
  std::vector<size_t> passed, own;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_CPU_TABLEEXCHANGE_H
