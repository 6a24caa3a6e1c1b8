//===- Channel.cpp - Signals between the GPUs of a group ------------------===//

#include "Channel.h"

using namespace mlir;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::ChannelControl;
using ::commfuse::abi::ChannelMember;
using ::commfuse::abi::ChannelView;
using LLVM::AtomicOrdering;

static constexpr int64_t kFlagBytes = sizeof(uint32_t);
static constexpr int64_t kPollIntervalNs = 64;

// With no sync scope, these two have system scope.
static Int loadSystemWide(KernelBuilder &b, Type type, Ptr from,
                          AtomicOrdering ordering) {
  Value loaded = b.load(type, from);
  loaded.getDefiningOp<LLVM::LoadOp>().setOrdering(ordering);
  return b.wrap(loaded);
}

static void storeSystemWide(KernelBuilder &b, Value value, Ptr to,
                            AtomicOrdering ordering) {
  unsigned bytes = value.getType().getIntOrFloatBitWidth() / 8;
  LLVM::StoreOp::create(b, value, to, bytes).setOrdering(ordering);
}

static Int readClockNs(KernelBuilder &b) {
  return b.wrap(NVVM::GlobalTimerOp::create(b, b.getI64Type()));
}

Channel::Channel(KernelBuilder &b, Ptr view, Int op, int64_t size)
    : b(b), view(view), op(op), size(size) {
  index = b.wrap(
      b.loadInvariant(b.getI32Type(), view + offsetof(ChannelView, index)));
  control = getControl(index);
  Ptr completed = control + offsetof(ChannelControl, completed);
  epoch = b.wrap(b.load(b.getI32Type(), completed)) + 1;
}

Ptr Channel::getCallSlot(Int owner, Int sender) {
  return getControl(owner) + offsetof(ChannelControl, calls) +
         (epoch % 2 * abi::kMaxChannelMembers + sender) * sizeof(uint64_t);
}

// Made where it is needed, since a GEMM has no register to keep it in.
Int Channel::describeCall() {
  return op * (int64_t{1} << abi::kCallOpShift) |
         batch * (int64_t{1} << abi::kCallBatchShift) |
         epoch.wide() % (1 << abi::kCallBatchShift);
}

void Channel::announce(Int given) {
  batch = given;
  b.emitIf(b.block().equals(0), [&] {
    forEachPeer(b.i32(0), b.i32(size - 1), [&](Int member) {
      Int call = describeCall();
      storeSystemWide(b, call, getCallSlot(member, index),
                      AtomicOrdering::monotonic);
    });
  });
}

// No member is two epochs ahead, since it would have had to pass this wait.
void Channel::compareCall(Int member) {
  Int call = describeCall();
  Ptr slot = getCallSlot(index, member);
  Int isAlone = loadViewField(offsetof(ChannelView, isAlone)).differs(0);
  await({}, [&] {
    Int seen =
        loadSystemWide(b, b.getI64Type(), slot, AtomicOrdering::monotonic);
    Int isCurrent = seen.differs(0) &
                    ((seen ^ call) % (1 << abi::kCallBatchShift)).equals(0);
    Int isMet = seen.equals(call) | isAlone;
    return Poll{isMet, member, {}, isCurrent & !isMet};
  });
}

Int Channel::loadMemberField(Int member, size_t offset) {
  Ptr entry =
      view + offsetof(ChannelView, members) + member * sizeof(ChannelMember);
  return b.wrap(b.loadInvariant(b.getI64Type(), entry + offset));
}

Ptr Channel::getControl(Int member) {
  return b.toGlobal(loadMemberField(member, offsetof(ChannelMember, control)));
}

Ptr Channel::getData(Int member) {
  return b.toGlobal(loadMemberField(member, offsetof(ChannelMember, data)));
}

Int Channel::loadViewField(size_t offset) {
  return b.wrap(b.loadInvariant(b.getI64Type(), view + offset));
}

Channel::Outcome Channel::await(TypeRange types, function_ref<Poll()> poll) {
  Type word = b.getI64Type();
  auto getFailureWord = [&](Int owner) {
    return b.toGlobal(loadMemberField(owner, offsetof(ChannelMember, failure)));
  };
  Ptr ownFailure = getFailureWord(index);
  Int timeout = loadViewField(offsetof(ChannelView, timeoutNs));
  Int start = readClockNs(b);

  SmallVector<Type> carried = {word, b.getI1Type(), b.getI32Type(),
                               b.getI1Type()};
  llvm::append_range(carried, types);
  KernelBuilder::Carried last = b.emitUntil(carried, [&] {
    Int earlier =
        loadSystemWide(b, word, ownFailure, AtomicOrdering::monotonic);
    Poll seen = poll();
    Int isOutOfStep = seen.isOutOfStep.value_or(b.i1(false));
    Int isLate =
        isOutOfStep | ((!seen.isMet) & (timeout < readClockNs(b) - start));
    Int isOver = seen.isMet | isLate | earlier.differs(0);
    b.emitIf(!isOver,
             [&] { NVVM::NanosleepOp::create(b, b.i32(kPollIntervalNs)); });
    KernelBuilder::Carried values = {isOver, earlier, isLate, seen.missing,
                                     isOutOfStep};
    llvm::append_range(values, seen.values);
    return values;
  });

  // An earlier failure is passed on too, even if the wait is over: it may have
  // come from another group, and spoiled what this rank is about to send.
  Int earlier = b.wrap(last[0]), gaveUp = earlier.differs(0) | b.wrap(last[1]);
  b.emitIf(gaveUp, [&] {
    Int missing =
        loadMemberField(b.wrap(last[2]), offsetof(ChannelMember, rank));
    Int blame = (op + 1) * (int64_t{1} << abi::kFailedOpShift) |
                b.wrap(last[3]).select(b.i64(abi::kOutOfStep), missing);
    Int failure = earlier.differs(0).select(earlier, blame);
    b.emitFor(b.i32(0), b.i32(size), b.i32(1), [&](Int other) {
      storeSystemWide(b, failure, getFailureWord(other),
                      AtomicOrdering::monotonic);
    });
    storeSystemWide(
        b, failure,
        b.toGlobal(loadViewField(offsetof(ChannelView, hostFailure))),
        AtomicOrdering::monotonic);
    // The fence gets those stores out before the trap ends the context.
    Int traps = loadSystemWide(
        b, word, b.toGlobal(loadViewField(offsetof(ChannelView, hostTraps))),
        AtomicOrdering::monotonic);
    b.emitIf(traps.differs(0), [&] {
      b.emitAssembly(Type(), {}, "membar.sys; trap;", "~{memory}");
    });
  });
  return {gaveUp, llvm::to_vector(ArrayRef(last).take_back(types.size()))};
}

Int Channel::passOnFailure() {
  return await({}, [&] { return Poll{b.i1(true), index}; }).gaveUp;
}

Int Channel::awaitFlag(size_t flagsOffset, Int target, Int member) {
  Ptr flag = control + flagsOffset + member * kFlagBytes;
  auto poll = [&] {
    Int seen = loadSystemWide(b, b.getI32Type(), flag, AtomicOrdering::acquire);
    return Poll{seen.hasReached(target), member};
  };
  return await({}, poll).gaveUp;
}

void Channel::signal(size_t flagsOffset, Int member) {
  storeSystemWide(b, epoch,
                  getControl(member) + flagsOffset + index * kFlagBytes,
                  AtomicOrdering::release);
}

Int Channel::awaitFlags(Int first, Int last, size_t flagsOffset, Int target) {
  // Stepping over this GPU's own place keeps the wait free of branches.
  Int skipsSelf = (!(index < first)) & !(last < index);
  Int end = skipsSelf.select(last, last + 1);
  auto wait = [&](Int place, ValueRange gaveUp) -> KernelBuilder::Carried {
    Int member = (skipsSelf & !(place < index)).select(place + 1, place);
    return {b.wrap(gaveUp.front()) | awaitFlag(flagsOffset, target, member)};
  };
  Value no = b.i1(false);
  return b.wrap(
      b.emitFor(first + b.thread(), end, b.i32(b.numThreads()), no, wait)
          .front());
}

Int Channel::awaitArrivals(Int first, Int last) {
  return awaitFlags(first, last, offsetof(ChannelControl, arrived), epoch);
}

Int Channel::awaitReleases(Int first, Int last) {
  return awaitFlags(first, last, offsetof(ChannelControl, released), epoch - 1);
}

void Channel::forEachPeer(Int first, Int last, function_ref<void(Int)> body) {
  b.emitFor(first + b.thread(), last + 1, b.i32(b.numThreads()),
            [&](Int member) {
              b.emitIf(member.differs(index), [&] { body(member); });
            });
}

Int Channel::countDown(Ptr counter, Int total) {
  Int limit = total - 1;
  // llvm.atomicrmw would lose its ordering and scope on the way to PTX.
  Value before = b.emitAssembly(b.getI32Type(), {Value(counter), Value(limit)},
                                "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;",
                                "=r,l,r,~{memory}");
  return b.wrap(before).equals(limit);
}

void Channel::noteTileSent(Int member, Int tiles) {
  Ptr counter =
      control + offsetof(ChannelControl, sentTiles) + member * kFlagBytes;
  b.emitIf(countDown(counter, tiles),
           [&] { signal(offsetof(ChannelControl, arrived), member); });
}

void Channel::writeStamp() {
  b.emitIf(b.thread().equals(0),
           [&] { b.store(epoch, control + offsetof(ChannelControl, stamp)); });
}

Int Channel::isLastBlock(size_t counterOffset) {
  b.syncTeam();
  return b.syncTeamAny(
      b.wrap(b.emitIfOrZero(b.thread().equals(0), b.getI1Type(), [&] {
        return countDown(control + counterOffset, b.numBlocks());
      })));
}

void Channel::whenAllReleased(function_ref<void()> body) {
  b.emitIf(!b.syncTeamAny(awaitReleases(b.i32(0), b.i32(size - 1))), body);
}

void Channel::whenAllMet(size_t flagsOffset, function_ref<void()> body) {
  assert(b.numThreads() >= size && "a thread serves one member");
  Int serves = b.thread() < size;
  // No block can count again until all have passed this barrier.
  b.emitIf(isLastBlock(offsetof(ChannelControl, sentTiles)) & serves,
           [&] { signal(flagsOffset, b.thread()); });
  Value gaveUp = b.emitIfOrZero(serves, b.getI1Type(), [&] {
    return awaitFlag(flagsOffset, epoch, b.thread());
  });
  b.emitIf(!b.syncTeamAny(b.wrap(gaveUp)), body);
}

void Channel::finishEpoch(bool releases) {
  b.emitIf(isLastBlock(offsetof(ChannelControl, finishedBlocks)), [&] {
    forEachPeer(b.i32(0), b.i32(size - 1), [&](Int member) {
      if (releases)
        signal(offsetof(ChannelControl, released), member);
      compareCall(member);
    });
    b.emitIf(b.thread().equals(0), [&] {
      b.store(epoch, control + offsetof(ChannelControl, completed));
    });
  });
}
