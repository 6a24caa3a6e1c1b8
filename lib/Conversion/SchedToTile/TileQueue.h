//===- TileQueue.h - Which block computes which tile ------------*- C++ -*-===//
//
// A cluster starts with the tile of its own number, and draws further ones from
// a counter in global memory. So if another kernel keeps some blocks off the
// GPU, the others do their share, where a fixed schedule would take twice as
// long.
//
// Where warps have different jobs, one thread draws, and writes each number to
// a ring in the shared memory of all blocks of its cluster. The numbers rise,
// so a new one is its own signal. The ring needs no signal back: it is longer
// than the stages let one warp get ahead of another.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_TILEQUEUE_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_TILEQUEUE_H

#include "KernelBuilder.h"

namespace mlir::commfuse::kernel {

class TileQueue {
public:
  /// At the kernel's top level. It takes the last bytes of the tile's shared
  /// memory.
  TileQueue(KernelBuilder &b, TileAttr tile);

  /// With specialized warps: for one thread of each block, before a barrier of
  /// the whole cluster.
  void initialize();

  /// For whole warps: calls `body` for each of the cluster's numbers below
  /// `count`. In one of a kernel's loops, `draws` must hold for one thread of
  /// the block, and in the others it must be empty.
  void forEach(Int count, std::optional<Int> draws,
               function_ref<void(Int)> body);

private:
  /// An address in shared memory, in 32 bits.
  Int getSlot(Int step);
  Int drawTicket(Int count);
  /// These two run `body`, and return the next number.
  Int stepTogether(Int count, Int isDrawer, function_ref<void(Int)> body);
  Int stepApart(Int count, Int isDrawer, function_ref<void(Int)> body);
  void publish(Int slot, Int number);
  Int awaitAbove(Int slot, Int previous);

  KernelBuilder &b;
  int64_t cluster;
  bool hasSpecializedWarps;
  Ptr slots;
  Variable current, steps;
};

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_TILEQUEUE_H
