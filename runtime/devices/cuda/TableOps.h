//===- TableOps.h - Exchanges of tables, and embeddings ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_TABLEOPS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_TABLEOPS_H

#include "core/UpdatedTables.h"
#include "devices/cuda/TableKernel.h"
#include "transports/nccl/Communicator.h"
#include "transports/peer/Channels.h"

namespace commfuse::runtime::cuda {

/// An `all_to_all_v` without peer memory: a pack, NCCL and an unpack.
class PackedExchange {
public:
  /// Waits, with a deadline, for the stream that the op is on.
  using Await = std::function<void(const Op &)>;

  /// `communicator` is null for a group of one.
  PackedExchange(Gpu &gpu, Allocations &memory, const Kernels &kernels,
                 const Op &op, const schema::TableKernels &specs,
                 Membership group, abi::ExchangeParameters parameters,
                 Communicator *communicator, Await await);

  /// Collective. Has NCCL connect the members, which it does on first use.
  void warmUp();
  /// An async op that must wait for its counts leaves the rest to `finish`.
  void start(const OpCall &call);
  void finish();

private:
  void gatherHeaders();
  void moveMessages();
  void readSizes();

  Gpu &gpu;
  const Op &op;
  Membership group;
  abi::ExchangeParameters parameters;
  Communicator *communicator;
  Await await;
  TableOperands operands;
  std::optional<Kernel> count, pack, unpack;
  std::vector<std::byte> headers;
  /// Of the message to and from each member.
  std::vector<size_t> sentBytes, receivedBytes;
  bool isUnderWay = false, waitsForCounts = false;
};

class TableOps {
public:
  TableOps(Gpu &gpu, const Kernels &kernels, const RankSetup &setup,
           const Alarm &alarm);

  PreparedStep prepareEmbeddings(const Op &op,
                                 const schema::TableKernels &specs);
  PreparedStep prepareOnChannel(const Op &op, const schema::TableKernels &specs,
                                const Channel &channel);
  PreparedStep preparePacked(const Op &op, const schema::TableKernels &specs,
                             Communicator *communicator,
                             PackedExchange::Await await);
  /// Enqueues what is left of an async op.
  void finish(const Op &op);

  /// Collective.
  void warmUp();
  void report(nlohmann::json &object) const;

private:
  abi::ExchangeParameters describeExchange(const Op &op);

  Gpu &gpu;
  const Kernels &kernels;
  RankSetup setup;
  Address fault;
  Allocations memory;
  UpdatedTables updated;
  /// Of each of those, in the GPU's memory and in the host's.
  Address updateCounts;
  PinnedWords hostCounts;
  std::map<int, PackedExchange> packed;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_TABLEOPS_H
