//===- NetworkOps.h - The ops of a group that spans hosts -------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORKOPS_H
#define COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORKOPS_H

#include "transports/mpi/NetworkChannel.h"
#include "transports/shm/SharedOps.h"

namespace commfuse::runtime::cpu {

/// Members reduce in their order, so results have the bits that they would have
/// on one host.
class NetworkOps final : public GroupOps {
public:
  /// `tableGroup` is MPI's communicator of this group, if it exchanges tables.
  NetworkOps(const RankSetup &setup, const Groups &groups, int tag,
             mpi::Handle tableGroup, Gemms &gemms, TableExchange tables);

private:
  void start(const OpCall &call) override;
  void finish(const OpCall &call) override;
  void allGatherGemm(OpCall call) override;
  void gemmReduceScatter(OpCall call) override;

  void startAllReduce(const OpCall &call);
  void finishAllReduce(const OpCall &call);
  void startTables(const OpCall &call);
  void finishTables(const OpCall &call);
  /// Of this round's messages, which it ends.
  void reduceMessages(const Op &op, std::byte *result, size_t bytes);

  NetworkChannel channel;
  Gemms &gemms;
  std::vector<const std::byte *> sources;

  TableExchange tables;
  mpi::Handle tableGroup;
  /// Like a slot in shared memory, but with only this member's messages.
  mpi::Network::Buffer tableMemory;
  std::byte *tableSlot = tableMemory->data();
  mpi::Network::Slices sent, received;
  mpi::Network::Request tablesMoved;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORKOPS_H
