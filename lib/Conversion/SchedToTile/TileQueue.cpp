//===- TileQueue.cpp - Which block computes which tile --------------------===//

#include "TileQueue.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;

static constexpr int64_t kSlotBytes = sizeof(uint32_t);
static constexpr int64_t kSlots = TileAttr::kQueueBytes / kSlotBytes;

TileQueue::TileQueue(KernelBuilder &b, TileAttr tile)
    : b(b), cluster(tile.getCluster()), hasSpecializedWarps(tile.getWgmma()),
      slots(b.sharedMemory() + (tile.getSharedBytes() - TileAttr::kQueueBytes)),
      current(b, b.block() / cluster), steps(b, b.i32(0)) {}

void TileQueue::initialize() {
  for (int64_t slot : llvm::seq(kSlots))
    b.store(b.i32(0), slots + slot * kSlotBytes);
}

Int TileQueue::getSlot(Int step) {
  return b.wrap(LLVM::PtrToIntOp::create(b, b.getI32Type(), Value(slots))) +
         step % kSlots * kSlotBytes;
}

Int TileQueue::drawTicket(Int count) {
  // There is one draw for each tile, so the last leaves the counter at zero.
  // A rank's GEMMs run one at a time, and share it.
  return b.wrap(b.emitAssembly(
      b.getI32Type(), {Value(b.globalWord("tile_counter")), Value(count - 1)},
      "atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;", "=r,l,r"));
}

void TileQueue::publish(Int slot, Int number) {
  if (cluster == 1) {
    b.emitAssembly(Type(), {Value(slot), Value(number)},
                   "st.relaxed.cta.shared.u32 [$0], $1;", "r,r,~{memory}");
    return;
  }
  for (int64_t block : llvm::seq(cluster)) {
    Value there =
        b.emitAssembly(b.getI32Type(), {Value(slot), Value(b.i32(block))},
                       "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,n");
    b.emitAssembly(Type(), {there, Value(number)},
                   "st.relaxed.cluster.shared::cluster.u32 [$0], $1;",
                   "r,r,~{memory}");
  }
}

Int TileQueue::awaitAbove(Int slot, Int previous) {
  StringRef load = cluster == 1 ? "ld.relaxed.cta.shared.u32 $0, [$1];"
                                : "ld.relaxed.cluster.shared.u32 $0, [$1];";
  Type type = b.getI32Type();
  Value number =
      b.emitUntil(type, [&]() -> KernelBuilder::Carried {
         Int seen =
             b.wrap(b.emitAssembly(type, Value(slot), load, "=r,r,~{memory}"));
         return {previous < seen, seen};
       }).front();
  // This lets ptxas keep it, and all that follows from it, in uniform
  // registers.
  return b.wrap(b.emitAssembly(
      type, number, "redux.sync.max.u32 $0, $1, 0xffffffff;", "=r,r"));
}

Int TileQueue::stepTogether(Int count, Int isDrawer,
                            function_ref<void(Int)> body) {
  // This kernel has no register to hold a ticket during the tile, whose own
  // barriers keep this store after the last step's loads.
  body(current.get());
  b.emitIf(isDrawer,
           [&] { b.store(drawTicket(count) + b.numBlocks(), slots); });
  b.syncTeam();
  return b.wrap(b.load(b.getI32Type(), slots));
}

Int TileQueue::stepApart(Int count, Int isDrawer,
                         function_ref<void(Int)> body) {
  // Drawn first and used last, so that the tile hides its latency.
  Value ticket = b.emitIfOrZero(isDrawer, b.getI32Type(),
                                [&]() -> Value { return drawTicket(count); });
  body(current.get());
  Int slot = getSlot(steps.get());
  steps.set(steps.get() + 1);
  b.emitIf(isDrawer,
           [&] { publish(slot, b.wrap(ticket) + b.numBlocks() / cluster); });
  return awaitAbove(slot, current.get());
}

void TileQueue::forEach(Int count, std::optional<Int> draws,
                        function_ref<void(Int)> body) {
  Int isDrawer = draws ? *draws & (b.block() % cluster).equals(0) : b.i1(false);
  b.emitIf(current.get() < count, [&] {
    b.emitUntil({}, [&]() -> KernelBuilder::Carried {
      current.set(hasSpecializedWarps ? stepApart(count, isDrawer, body)
                                      : stepTogether(count, isDrawer, body));
      return {!(current.get() < count)};
    });
  });
}
