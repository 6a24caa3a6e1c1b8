//===- SharedOps.h - Collectives and GEMMs on the CPU -----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_SHM_SHAREDOPS_H
#define COMMFUSE_RUNTIME_TRANSPORTS_SHM_SHAREDOPS_H

#include "transports/shm/Channel.h"
#include "devices/cpu/Gemms.h"
#include "transports/shm/RemoteMemory.h"
#include "devices/cpu/TableExchange.h"

namespace commfuse::runtime::cpu {

/// The slot that a communicating op needs.
size_t slotBytesFor(const Op &op);

/// Runs the ops of one group. Its buffers serve one op at a time, so starting
/// an op finishes an async one that is still under way.
class GroupOps {
public:
  virtual ~GroupOps() = default;

  /// An async op only publishes its input.
  void run(const OpCall &call);
  void wait(const Op &op);

private:
  /// These two are for ops that are not fused.
  virtual void start(const OpCall &call) = 0;
  virtual void finish(const OpCall &call) = 0;
  virtual void allGatherGemm(OpCall call) = 0;
  virtual void gemmReduceScatter(OpCall call) = 0;

  void finishPending();

  std::optional<OpCall> pending;
  /// Generated code keeps an op's operands only until it has started.
  std::vector<uint64_t> pendingOperands;
};

/// For a group on one host.
class ChannelOps final : public GroupOps {
public:
  ChannelOps(Channel channel, Gemms &gemms, const RemoteMemory *remote,
             TableExchange tables)
      : channel(std::move(channel)), gemms(gemms), remote(remote),
        tables(std::move(tables)), sources(this->channel.group.size()) {}

private:
  void start(const OpCall &call) override;
  void finish(const OpCall &call) override;
  void allGatherGemm(OpCall call) override;
  void gemmReduceScatter(OpCall call) override;

  Channel channel;
  Gemms &gemms;
  /// May be null.
  const RemoteMemory *remote;
  TableExchange tables;
  std::vector<const std::byte *> sources;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_SHM_SHAREDOPS_H
