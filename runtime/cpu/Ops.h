//===- Ops.h - Collectives and GEMMs on the CPU -----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CPU_OPS_H
#define COMMFUSE_RUNTIME_CPU_OPS_H

#include "cpu/Channel.h"
#include "cpu/Gemms.h"
#include "cpu/RemoteMemory.h"
#include "cpu/TableExchange.h"

namespace commfuse::runtime::cpu {

/// The slot that a communicating op needs.
size_t slotBytesFor(const Op &op);

/// Runs the ops of one channel. Its slots serve one op at a time, so starting
/// an op finishes an async one that is still under way.
class ChannelOps {
public:
  ChannelOps(Channel channel, Gemms &gemms, const RemoteMemory *remote,
             TableExchange tables)
      : channel(std::move(channel)), gemms(gemms), remote(remote),
        tables(std::move(tables)), sources(this->channel.group.size()) {}

  /// An async op only publishes its input.
  void run(const OpCall &call);
  void wait(const Op &op);

private:
  void finishPending();
  void start(const OpCall &call);
  void finish(const OpCall &call);
  void allGatherGemm(OpCall call);
  void gemmReduceScatter(OpCall call);

  Channel channel;
  Gemms &gemms;
  /// May be null.
  const RemoteMemory *remote;
  TableExchange tables;
  std::vector<const std::byte *> sources;
  std::optional<OpCall> pending;
  /// Generated code keeps an op's operands only until it has started.
  std::vector<uint64_t> pendingOperands;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_CPU_OPS_H
