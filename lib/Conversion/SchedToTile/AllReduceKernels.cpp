//===- AllReduceKernels.cpp - The all-reduce algorithms -------------------===//
//
// All but multimem push: a store over a link costs one trip, and a load two. So
// they read the input once, wherever it lies, and need no staging copy.
//
//===----------------------------------------------------------------------===//

#include "AllReduceData.h"
#include "Channel.h"
#include "Reduce.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::ChannelView;
using ::commfuse::abi::CollectiveParameters;
using ::commfuse::abi::PeerFlags;

static constexpr int64_t kVectorBytes = AllReduceData::kVectorBytes;

// The push algorithm sends each 32-bit word with the epoch beside it, as one
// 64-bit access, so the data is its own signal. A vector takes two lines of 16
// bytes. Epochs use two halves of the data area in turn: no member can be two
// epochs ahead, since it would have had to receive from all in between.
static constexpr int64_t kPushVectors =
    kMostPushBytes / kVectorBytes + AllReduceManyOp::kMostInputs;
static constexpr int64_t kLines = 2, kHalves = 2;

namespace {
class AllReduceKernel {
public:
  AllReduceKernel(KernelBuilder &b, const AllReduceSpec &spec)
      : b(b), spec(spec), members(spec.members), data(b, spec),
        type(data.getVectorType()), vectors(data.countVectors()),
        channel(b, b.pointerParameter(offsetof(CollectiveParameters, view)),
                b.parameter(offsetof(CollectiveParameters, op)), members),
        self(channel.getIndex()), area(channel.getData(self)) {
    channel.announce(b.parameter(offsetof(CollectiveParameters, batch)));
  }

  void push() {
    b.emitIf(!channel.passOnFailure(), [&] {
      b.forEachInGrid(vectors, [&](Int vector) {
        Value words = LLVM::BitcastOp::create(
            b, b.getTransferType(kVectorBytes), data.loadInput(vector));
        channel.forEachMember([&](Int member) {
          for (int64_t line : llvm::seq(kLines))
            storeLine(getLine(channel.getData(member), self, line, vector),
                      words, line);
        });
      });
    });
    data.storeResults([&](Int vector) { return receive(vector); });
    refreshOneSlot();
    channel.finishEpoch(/*releases=*/false);
  }

  void oneShot() {
    channel.whenAllReleased([&] {
      b.forEachInGrid(vectors, [&](Int vector) {
        Value value = data.loadInput(vector);
        channel.forEachMember([&](Int member) {
          b.store(value, channel.getData(member) +
                             (self.wide() * vectors + vector) * kVectorBytes);
        });
      });
      channel.afterBarrier(offsetof(PeerFlags, arrived), [&] {
        data.storeResults(
            [&](Int vector) { return reduceArrivals(vectors, vector); });
      });
    });
    channel.finishEpoch();
  }

  /// The data area holds each member's part of this one's slice, and then all
  /// reduced slices.
  void twoShot() {
    Int slice = vectors.divideCeil(members), reducedAt = slice * members;
    auto scatter = [&](Int offset) {
      SmallVector<Value> values;
      channel.forEachMember([&](Int member) {
        values.push_back(
            data.loadInput((member.wide() * slice + offset).min(vectors - 1)));
      });
      auto next = values.begin();
      channel.forEachMember([&](Int member) {
        b.store(*next++, channel.getData(member) +
                             (self.wide() * slice + offset) * kVectorBytes);
      });
    };
    auto broadcast = [&](Int offset) {
      Value value = reduceArrivals(slice, offset);
      channel.forEachMember([&](Int member) {
        b.store(value,
                channel.getData(member) +
                    (reducedAt + self.wide() * slice + offset) * kVectorBytes);
      });
    };
    channel.whenAllReleased([&] {
      b.forEachInGrid(slice, scatter);
      channel.afterBarrier(offsetof(PeerFlags, arrived), [&] {
        b.forEachInGrid(slice, broadcast);
        channel.afterBarrier(offsetof(PeerFlags, reduced), [&] {
          storeFrom(area + reducedAt * kVectorBytes);
        });
      });
    });
    channel.finishEpoch();
  }

  /// The switch reduces this member's slice and writes it to all. What does not
  /// lie in the scratch arena passes through the data area.
  void multimem() {
    Ptr shared =
        b.toGlobal(channel.loadViewField(offsetof(ChannelView, multicastData)));
    Int shift =
        channel.loadViewField(offsetof(ChannelView, scratchToMulticast));
    Int reducedAt = vectors * kVectorBytes;
    Ptr from = spec.readsScratch ? data.getOperand(0) + shift : shared;
    Ptr to =
        spec.writesScratch ? data.getOperand(1) + shift : shared + reducedAt;
    Int slice = vectors.divideCeil(members),
        first = (self.wide() * slice).min(vectors);

    channel.whenAllReleased([&] {
      if (!spec.readsScratch)
        b.forEachInGrid(vectors, [&](Int vector) {
          b.store(data.loadInput(vector), area + vector * kVectorBytes);
        });
      meetAcrossAliases(offsetof(PeerFlags, arrived), [&] {
        b.forEachInGrid(slice.min(vectors - first), [&](Int offset) {
          Int place = (first + offset) * kVectorBytes;
          reduceInSwitch(from + place, to + place);
        });
        meetAcrossAliases(offsetof(PeerFlags, reduced), [&] {
          if (!spec.writesScratch)
            storeFrom(area + reducedAt);
        });
      });
    });
    channel.finishEpoch();
  }

private:
  Value reduceArrivals(Int vectorsEach, Int vector) {
    return reduce(b, spec.reduction, members, [&](int64_t member) {
      return b.load(type,
                    area + (vectorsEach * member + vector) * kVectorBytes);
    });
  }

  void storeFrom(Ptr reduced) {
    data.storeResults([&](Int vector) {
      return b.load(type, reduced + vector * kVectorBytes);
    });
  }

  /// A multicast and a plain address of the same memory are different proxies.
  void meetAcrossAliases(size_t flags, function_ref<void()> body) {
    auto fence = [&] {
      NVVM::FenceProxyOp::create(b, NVVM::ProxyKind::alias, /*space=*/nullptr);
    };
    fence();
    channel.afterBarrier(flags, [&] {
      fence();
      body();
    });
  }

  void reduceInSwitch(Ptr from, Ptr to) {
    StringRef form = spec.element.isF32()   ? "v4.f32"
                     : spec.element.isF16() ? "acc::f32.v4.f16x2"
                                            : "acc::f32.v4.bf16x2";
    Type word = spec.element.isF32() ? Type(b.getF32Type()) : b.getI32Type();
    StringRef outputs = spec.element.isF32() ? "=f,=f,=f,=f" : "=r,=r,=r,=r";
    SmallVector<Value> operands = b.unpackStruct(
        b.emitAssembly(LLVM::LLVMStructType::getLiteral(
                           b.getContext(), SmallVector<Type>(4, word)),
                       Value(from),
                       ("multimem.ld_reduce.relaxed.sys.global.add." + form +
                        " {$0, $1, $2, $3}, [$4];")
                           .str(),
                       (outputs + ",l,~{memory}").str()));
    for (Value &operand : operands)
      operand = b.createOrFold<LLVM::BitcastOp>(b.getF32Type(), operand);
    operands.push_back(to);
    b.emitAssembly(
        {}, operands,
        "multimem.st.relaxed.sys.global.v4.f32 [$4], {$0, $1, $2, $3};",
        "f,f,f,f,l,~{memory}");
  }

  Ptr getLine(Ptr dataArea, Int sender, int64_t line, Int vector) {
    Int lines =
        ((channel.getEpoch() % kHalves * members + sender) * kLines + line)
            .wide();
    return dataArea + (lines * kPushVectors + vector) * kVectorBytes;
  }

  void storeLine(Ptr to, Value words, int64_t line) {
    SmallVector<Value> operands = {to};
    for (int64_t index : {2 * line, 2 * line + 1}) {
      Int word =
          b.wrap(LLVM::ExtractElementOp::create(b, words, Value(b.i32(index))));
      operands.push_back(channel.getEpoch().wide() * kEpochFactor |
                         word.wide());
    }
    b.emitAssembly({}, operands, "st.relaxed.sys.global.v2.b64 [$0], {$1, $2};",
                   "l,l,l,~{memory}");
  }

  /// Adds the sender's vector to `values`, and tells whether it is this
  /// epoch's.
  Int loadLines(int64_t sender, Int vector, SmallVectorImpl<Value> &values) {
    Type pair = LLVM::LLVMStructType::getLiteral(
        b.getContext(), {b.getI64Type(), b.getI64Type()});
    SmallVector<Value> words;
    Int isFresh = b.i1(true);
    for (int64_t line : llvm::seq(kLines)) {
      Value from = getLine(area, b.i32(sender), line, vector);
      for (Value stamped : b.unpackStruct(b.emitAssembly(
               pair, from, "ld.relaxed.sys.global.v2.b64 {$0, $1}, [$2];",
               "=l,=l,l,~{memory}"))) {
        words.push_back(b.wrap(stamped).narrow());
        isFresh = isFresh & (b.wrap(stamped) / kEpochFactor)
                                .narrow()
                                .equals(channel.getEpoch());
      }
    }
    values.push_back(LLVM::BitcastOp::create(b, type, b.createVector(words)));
    return isFresh;
  }

  Value receive(Int vector) {
    SmallVector<Type> types(members, type);
    Channel::Outcome outcome = channel.await(types, [&] {
      Channel::Poll poll{b.i1(true), b.i32(0)};
      for (int64_t sender : llvm::seq(members)) {
        Int isFresh = loadLines(sender, vector, poll.values);
        poll.isMet = poll.isMet & isFresh;
        poll.missing = isFresh.select(poll.missing, sender);
      }
      return poll;
    });
    return reduce(b, spec.reduction, members,
                  [&](int64_t sender) { return outcome.values[sender]; });
  }

  /// A slot that only large messages use must not keep an epoch for so long
  /// that the counter comes round to it again.
  void refreshOneSlot() {
    Int slot = (channel.getEpoch() / kHalves % kPushVectors).wide();
    b.emitIf(b.block().equals(0) & (b.thread() < members) & !(slot < vectors),
             [&] {
               Value zeros =
                   LLVM::ZeroOp::create(b, b.getTransferType(kVectorBytes));
               for (int64_t line : llvm::seq(kLines))
                 storeLine(getLine(area, b.thread(), line, slot), zeros, line);
             });
  }

  static constexpr int64_t kEpochFactor = int64_t{1} << 32;

  KernelBuilder &b;
  const AllReduceSpec &spec;
  int64_t members;
  AllReduceData data;
  VectorType type;
  Int vectors;
  Channel channel;
  Int self;
  Ptr area;
};
} // namespace

int64_t AllReduceSpec::getDataBytes() const {
  int64_t vectors = AllReduceData::countMostVectors(*this);
  if (algorithm == Algorithm::Push)
    return kHalves * members * kLines * kPushVectors * kVectorBytes;
  if (algorithm == Algorithm::OneShot)
    return members * vectors * kVectorBytes;
  return 2 * llvm::alignTo(vectors, members) * kVectorBytes;
}

KernelAttr kernel::generateAllReduce(const Destination &to,
                                     const AllReduceSpec &spec) {
  constexpr int64_t kThreads = 512, kMostRowBlocks = 128;
  size_t operands = spec.norm ? 5 : 2 * spec.parts.size();
  KernelBuilder b(to.module, to.loc, to.name,
                  sizeof(CollectiveParameters) + operands * sizeof(uint64_t),
                  kThreads);
  switch (spec.algorithm) {
  case Algorithm::Library: {
    AllReduceData data(b, spec);
    constexpr size_t kSumOperand = 3;
    data.storeResults([&](Int vector) {
      return b.load(data.getVectorType(),
                    data.getOperand(kSumOperand) + vector * kVectorBytes);
    });
    break;
  }
  case Algorithm::Push:
    AllReduceKernel(b, spec).push();
    break;
  case Algorithm::OneShot:
    AllReduceKernel(b, spec).oneShot();
    break;
  case Algorithm::TwoShot:
    AllReduceKernel(b, spec).twoShot();
    break;
  case Algorithm::Multimem:
    requireChip(to.module, kSm90);
    AllReduceKernel(b, spec).multimem();
    break;
  }

  int64_t bytes = AllReduceData::countMostVectors(spec) * kVectorBytes;
  int64_t blocks = countCollectiveBlocks(spec.algorithm, bytes);
  if (spec.norm) {
    int64_t rows =
        bytes / getElementBytes(spec.element) / spec.norm.getColumns();
    blocks = std::max(blocks, std::min(rows, kMostRowBlocks));
  }
  int64_t sharedBytes = spec.norm ? kThreads / kWarpSize * sizeof(float) : 0;
  return KernelAttr::get(b.getContext(), to.name, blocks, kThreads, sharedBytes,
                         1, ArrayAttr());
}
