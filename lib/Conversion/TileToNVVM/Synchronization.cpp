//===- Synchronization.cpp - Flags, waits and barriers --------------------===//

#include "Patterns.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::ChannelMember;
using ::commfuse::abi::ChannelView;
using LLVM::AtomicOrdering;

static constexpr int64_t kPollIntervalNs = 64;
static Int loadWord(KernelBuilder &b, Ptr from) {
  return b.wrap(b.loadInvariant(b.getI64Type(), from));
}

static Int loadMemberField(KernelBuilder &b, Value view, Value member,
                           size_t offset) {
  return loadWord(b, b.wrapPointer(view) + offsetof(ChannelView, members) +
                         b.wrap(member) * sizeof(ChannelMember) + offset);
}

static LogicalResult lowerMember(tile::MemberOp op, PatternRewriter &rewriter) {
  KernelBuilder b(op, rewriter.getListener());
  rewriter.replaceOp(
      op, b.loadInvariant(op.getType(), b.wrapPointer(op.getView()) +
                                            offsetof(ChannelView, index)));
  return success();
}

static size_t getOffset(tile::Area area) {
  switch (area) {
  case tile::Area::Control:
    return offsetof(ChannelMember, control);
  case tile::Area::Data:
    return offsetof(ChannelMember, data);
  case tile::Area::Failure:
    return offsetof(ChannelMember, failure);
  }
  llvm_unreachable("unknown area");
}

static LogicalResult lowerPeerAddress(tile::PeerAddressOp op,
                                      PatternRewriter &rewriter) {
  KernelBuilder b(op, rewriter.getListener());
  rewriter.replaceOp(
      op, Value(b.toGlobal(loadMemberField(b, op.getView(), op.getMember(),
                                           getOffset(op.getArea())))));
  return success();
}

// With no sync scope, these two have system scope.
static LogicalResult lowerNotify(tile::NotifyOp op, PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<LLVM::StoreOp>(
      op, op.getValue(), op.getFlag(), getElementBytes(op.getValue().getType()),
      /*isVolatile=*/false, /*isNonTemporal=*/false, /*isInvariantGroup=*/false,
      op.getRelaxed() ? AtomicOrdering::monotonic : AtomicOrdering::release);
  return success();
}

static LogicalResult lowerObserve(tile::ObserveOp op,
                                  PatternRewriter &rewriter) {
  AtomicOrdering ordering =
      op.getRelaxed() ? AtomicOrdering::monotonic : AtomicOrdering::acquire;
  rewriter
      .replaceOpWithNewOp<LLVM::LoadOp>(op, op.getType(), op.getFlag(),
                                        getElementBytes(op.getType()))
      .setOrdering(ordering);
  return success();
}

static LogicalResult lowerCountDown(tile::CountDownOp op,
                                    PatternRewriter &rewriter) {
  KernelBuilder b(op, rewriter.getListener());
  Int limit = b.wrap(op.getTotal()) - 1;
  // llvm.atomicrmw would lose its ordering and scope on the way to PTX.
  Value before = b.emitAssembly(b.getI32Type(), {op.getCounter(), Value(limit)},
                                "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;",
                                "=r,l,r,~{memory}");
  rewriter.replaceOp(op, Value(b.wrap(before).equals(limit)));
  return success();
}

static LogicalResult lowerBarrier(tile::BarrierOp op,
                                  PatternRewriter &rewriter) {
  KernelBuilder b(op, rewriter.getListener());
  Value number = b.i32(op.getNumber()), threads = b.i32(op.getThreads());
  if (!op.getCondition()) {
    NVVM::BarrierOp::create(b, Type(), number, threads, /*reductionOp=*/nullptr,
                            Value());
    rewriter.eraseOp(op);
    return success();
  }
  // NVVM's reducing barrier is always the whole block's.
  rewriter.replaceOp(op, b.emitAssembly(b.getI1Type(),
                                        {number, threads, op.getCondition()},
                                        "bar.red.or.pred $0, $1, $2, $3;",
                                        "=b,n,n,b,~{memory}"));
  return success();
}

static Value getFailureWord(KernelBuilder &b, Value view, Value member) {
  return tile::PeerAddressOp::create(b, view.getType(), tile::Area::Failure,
                                     view, member);
}

static void reportFailure(KernelBuilder &b, tile::AwaitOp op, Value failure) {
  Ptr view = b.wrapPointer(op.getView());
  b.emitFor(b.i32(0), b.i32(op.getMembers()), b.i32(1), [&](Int member) {
    tile::NotifyOp::create(b, failure, getFailureWord(b, view, member),
                           /*relaxed=*/true);
  });
  Value host =
      b.toGlobal(loadWord(b, view + offsetof(ChannelView, hostFailure)));
  tile::NotifyOp::create(b, failure, host, /*relaxed=*/true);
  Value wish = b.toGlobal(loadWord(b, view + offsetof(ChannelView, hostTraps)));
  Int traps = b.wrap(
      tile::ObserveOp::create(b, b.getI64Type(), wish, /*relaxed=*/true));
  // The fence gets those stores out before the trap ends the context.
  b.emitIf(traps.differs(0), [&] {
    b.emitAssembly(Type(), {}, "membar.sys; trap;", "~{memory}");
  });
}

LogicalResult kernel::lowerAwait(tile::AwaitOp op, PatternRewriter &rewriter) {
  KernelBuilder b(op, rewriter.getListener());
  Type word = b.getI64Type(), flag = b.getI1Type();
  Value view = op.getView();
  auto readClockNs = [&] {
    return b.wrap(NVVM::GlobalTimerOp::create(b, word));
  };
  Value ownFailure =
      getFailureWord(b, view, tile::MemberOp::create(b, b.getI32Type(), view));
  Int timeout =
      loadWord(b, b.wrapPointer(view) + offsetof(ChannelView, timeoutNs));
  Int start = readClockNs();

  SmallVector<Type> carried = {word, flag, b.getI32Type(), flag};
  llvm::append_range(carried, op.getValues().getTypes());
  KernelBuilder::Carried last = b.emitUntil(carried, [&] {
    Int earlier =
        b.wrap(tile::ObserveOp::create(b, word, ownFailure, /*relaxed=*/true));
    SmallVector<Value> polled = inlineHere(b, rewriter, op.getBody());
    Int isMet = b.wrap(polled[0]), isOutOfStep = b.wrap(polled[2]);
    Int isHopeless =
        isOutOfStep | ((!isMet) & (timeout < readClockNs() - start));
    Int isOver = isMet | isHopeless | earlier.differs(0);
    b.emitIf(!isOver,
             [&] { NVVM::NanosleepOp::create(b, b.i32(kPollIntervalNs)); });
    KernelBuilder::Carried values = {isOver, earlier, isHopeless};
    llvm::append_range(values, ArrayRef(polled).drop_front());
    return values;
  });

  // An earlier failure is passed on too, even if the wait is over: it may have
  // come from another group, and spoiled what this rank is about to send.
  Int earlier = b.wrap(last[0]), gaveUp = earlier.differs(0) | b.wrap(last[1]);
  b.emitIf(gaveUp, [&] {
    Int missing =
        loadMemberField(b, view, last[2], offsetof(ChannelMember, rank));
    Int blame = (b.wrap(op.getOp()) + 1) * (int64_t{1} << abi::kFailedOpShift) |
                b.wrap(last[3]).select(b.i64(abi::kOutOfStep), missing);
    reportFailure(b, op, earlier.differs(0).select(earlier, blame));
  });
  SmallVector<Value> results = {gaveUp};
  llvm::append_range(results, ArrayRef(last).take_back(op.getValues().size()));
  rewriter.replaceOp(op, results);
  return success();
}

void kernel::populateSynchronizationPatterns(RewritePatternSet &patterns) {
  patterns.add(lowerMember)
      .add(lowerPeerAddress)
      .add(lowerNotify)
      .add(lowerObserve)
      .add(lowerCountDown)
      .add(lowerBarrier);
}
