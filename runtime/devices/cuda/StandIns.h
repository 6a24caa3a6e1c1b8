//===- StandIns.h - Channels whose peers are not there ----------*- C++ -*-===//
//
// A fused kernel can run without peer memory, on a channel that lies wholly on
// this GPU. Each use of it is epoch 1, and the peers' flags are already beyond
// that, unless an emulated link holds them back.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_STANDINS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_STANDINS_H

#include "devices/cuda/KernelOps.h"
#include "devices/cuda/LibraryOps.h"

#include <list>

namespace commfuse::runtime::cuda {

class StandIns {
public:
  /// Has a channel for each of `ops`.
  StandIns(Gpu &gpu, const RankSetup &setup, const Alarm &alarm,
           std::span<const Op *const> ops);

  /// Collective. NCCL gathers the shards, and then the op's kernel runs.
  PreparedOp prepareAfterNccl(const Op &op, KernelOps &kernels,
                              LibraryOps &libraries);

  /// Copies of this rank's first input stand for the peers' chunks, and the
  /// host signals their arrival at the pace of the emulated link.
  PreparedOp prepareEmulated(const Op &op, KernelOps &kernels);

private:
  const Channel &open(const Op &op) const;
  void rewind(const Channel &channel) const;
  void signalArrivals(const OpCall &call, const Channel &channel) const;

  Gpu &gpu;
  RankSetup setup;
  Allocations memory;
  std::map<ChannelKey, Channel> channels;
  /// The collectives within the ops that NCCL serves.
  std::list<Op> gathers;
  Owned<cu::Event> started;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_STANDINS_H
