//===- Ring.h - Buffers that warps pass to each other -----------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TARGET_SM90_RING_H
#define COMMFUSE_LIB_TARGET_SM90_RING_H

#include "AsyncProxy.h"

namespace mlir::commfuse::kernel {

/// One thread's place in a ring of buffers, each with a barrier that says it is
/// full and one that says it is empty.
class Ring {
public:
  Ring(KernelBuilder &b, Ptr barriers, int64_t size)
      : b(b), barriers(barriers), size(size), slot(b, b.i32(0)),
        lap(b, b.i32(0)) {}

  static constexpr int64_t kBytesPerSlot = 2 * MBarrier::kBytes;

  Int getLap() { return lap.get(); }
  void setLap(Int value) { lap.set(value); }
  Int getSlot() { return slot.get(); }
  MBarrier full(Int at) { return {b, barriers + at * MBarrier::kBytes}; }
  MBarrier empty(Int at) { return full(at + size); }

  void initialize(int64_t fillers, int64_t emptiers) {
    for (int64_t at : llvm::seq(size)) {
      full(b.i32(at)).initialize(fillers);
      empty(b.i32(at)).initialize(emptiers);
    }
  }

  void awaitFull() { full(slot.get()).wait(lap.get()); }
  void awaitEmpty() { empty(slot.get()).wait(lap.get() ^ 1); }

  void advance() {
    Int next = slot.get() + 1;
    Int wraps = next.equals(size);
    slot.set(wraps.select(b.i32(0), next));
    lap.set(wraps.select(lap.get() ^ 1, lap.get()));
  }

  /// Passes over buffers that other warps take.
  void skip(int64_t count) {
    Int next = slot.get() + count % (2 * size);
    slot.set(next % size);
    lap.set(lap.get() ^ next / size % 2);
  }

private:
  KernelBuilder &b;
  Ptr barriers;
  int64_t size;
  /// `lap` is the parity of the barriers' phase.
  Variable slot, lap;
};

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_TARGET_SM90_RING_H
