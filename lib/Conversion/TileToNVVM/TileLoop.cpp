//===- TileLoop.cpp - Which block computes which tile ---------------------===//
//
// Where warps have different jobs, one thread draws, and writes each number to
// a ring in the shared memory of all blocks of its cluster. The numbers rise,
// so a new one is its own signal. The ring needs no signal back: it is longer
// than the stages let one warp get ahead of another.
//
//===----------------------------------------------------------------------===//

#include "Patterns.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;

static constexpr int64_t kSlotBytes = sizeof(uint32_t);
static constexpr int64_t kSlots = TileAttr::kQueueBytes / kSlotBytes;

namespace {
class TileLoop {
public:
  TileLoop(tile::LoopOp op, PatternRewriter &rewriter)
      : op(op), rewriter(rewriter), b(op, rewriter.getListener()),
        cluster(op.getCluster()), slots(b.wrapPointer(op.getQueue())),
        count(b.wrap(op.getCount())),
        isDrawer(op.getDraws()
                     ? b.wrap(op.getDraws()) & (b.block() % cluster).equals(0)
                     : b.i1(false)),
        current(b, b.block() / cluster), steps(b, b.i32(0)) {}

  void emit() {
    b.emitIf(current.get() < count, [&] {
      b.emitUntil({}, [&]() -> KernelBuilder::Carried {
        current.set(op.getSpecialized() ? stepApart() : stepTogether());
        return {!(current.get() < count)};
      });
    });
  }

private:
  void inlineBody() {
    inlineHere(b, rewriter, op.getBody(), Value(current.get()));
  }
  /// An address in shared memory, in 32 bits.
  Int getSlot(Int step);
  Int drawTicket();
  /// These two run the body, and return the next number.
  Int stepTogether();
  Int stepApart();
  void publish(Int slot, Int number);
  Int awaitAbove(Int slot, Int previous);

  tile::LoopOp op;
  PatternRewriter &rewriter;
  KernelBuilder b;
  int64_t cluster;
  Ptr slots;
  Int count, isDrawer;
  Variable current, steps;
};
} // namespace

Int TileLoop::getSlot(Int step) {
  return b.wrap(LLVM::PtrToIntOp::create(b, b.getI32Type(), Value(slots))) +
         step % kSlots * kSlotBytes;
}

Int TileLoop::drawTicket() {
  // There is one draw for each tile, so the last leaves the counter at zero.
  // A rank's GEMMs run one at a time, and share it.
  return b.wrap(b.emitAssembly(
      b.getI32Type(), {Value(b.globalWords("tile_counter")), Value(count - 1)},
      "atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;", "=r,l,r"));
}

void TileLoop::publish(Int slot, Int number) {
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

Int TileLoop::awaitAbove(Int slot, Int previous) {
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

Int TileLoop::stepTogether() {
  // This kernel has no register to hold a ticket during the tile, whose own
  // barriers keep this store after the last step's loads.
  inlineBody();
  b.emitIf(isDrawer, [&] { b.store(drawTicket() + b.numBlocks(), slots); });
  b.asTeam({0, static_cast<int64_t>(op.getThreads()), 0},
           [&] { b.syncTeam(); });
  return b.wrap(b.load(b.getI32Type(), slots));
}

Int TileLoop::stepApart() {
  // Drawn first and used last, so that the tile hides its latency.
  Value ticket = b.emitIfOrZero(isDrawer, b.getI32Type(),
                                [&]() -> Value { return drawTicket(); });
  inlineBody();
  Int slot = getSlot(steps.get());
  steps.set(steps.get() + 1);
  b.emitIf(isDrawer,
           [&] { publish(slot, b.wrap(ticket) + b.numBlocks() / cluster); });
  return awaitAbove(slot, current.get());
}

LogicalResult kernel::lowerLoop(tile::LoopOp op, PatternRewriter &rewriter) {
  TileLoop(op, rewriter).emit();
  rewriter.eraseOp(op);
  return success();
}
