//===- AllReduceKernels.cpp - The all-reduce algorithms -------------------===//
//
// All but multimem push: a store over a link costs one trip, and a load two. So
// they read the input once, wherever it lies, and need no staging copy.
//
// But for `push`, the message is cut into slices. One block of each member
// takes a slice through all steps, and waits only for the blocks with the same
// slice.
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

static constexpr int64_t kVectorBytes = AllReduceData::kVectorBytes;

// The push algorithm sends each 32-bit word with the epoch beside it, as one
// 64-bit access, so the data is its own signal. A vector takes two lines of 16
// bytes. Epochs use two halves of the data area in turn: no member can be two
// epochs ahead, since it would have had to receive from all in between.
static constexpr int64_t kPushVectors =
    kMostPushBytes / kVectorBytes + AllReduceManyOp::kMostInputs;
static constexpr int64_t kLines = 2, kHalves = 2;

/// Loads that a thread keeps in flight where it only copies.
static constexpr int64_t kCopiesAtOnce = 8;

namespace {
/// The same on all members, however many blocks each gets.
struct Slicing {
  explicit Slicing(const AllReduceSpec &spec) {
    constexpr int64_t kMostRowBlocks = 128, kShortest = 256;
    int64_t vectors = AllReduceData::countMostVectors(spec);
    blocks = countCollectiveBlocks(spec.algorithm, vectors * kVectorBytes);
    unit = spec.norm ? spec.norm.getColumns() * getElementBytes(spec.element) /
                           kVectorBytes
                     : kShortest;
    if (spec.norm)
      blocks = std::max(blocks, std::min(vectors / unit, kMostRowBlocks));
    mostSlices = std::min(blocks, Channel::countMostSlices(spec.members));
    // The last slice may be short, and each is padded to equal shares.
    inboxVectors = vectors +
                   llvm::alignTo(llvm::divideCeil(vectors, mostSlices), unit) +
                   mostSlices * spec.members;
  }

  int64_t blocks, mostSlices;
  /// A slice's vectors are a multiple of this: whole rows, if there is a norm.
  int64_t unit;
  /// For a two-shot: room for every member's part of this one's shares.
  int64_t inboxVectors;
};

class AllReduceKernel {
public:
  AllReduceKernel(KernelBuilder &b, const AllReduceSpec &spec)
      : b(b), spec(spec), members(spec.members), data(b, spec),
        type(data.getVectorType()), vectors(data.countVectors()),
        channel(b, b.pointerParameter(offsetof(CollectiveParameters, view)),
                b.parameter(offsetof(CollectiveParameters, op)), members),
        self(channel.getIndex()), area(channel.getData(self)), slicing(spec),
        length(vectors.divideCeil(slicing.mostSlices * slicing.unit) *
               slicing.unit),
        share(length.divideCeil(members)),
        slices(((vectors + length - 1) / length).narrow()) {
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
      forEachSlice([&](Slice slice) {
        forEachInput(slice, [&](Int vector, Value value) {
          channel.forEachMember([&](Int member) {
            b.store(value, channel.getData(member) +
                               (self.wide() * vectors + vector) * kVectorBytes);
          });
        });
        channel.signalSlice(0, slice.number);
      });
      afterRound(0, [&](Slice slice) {
        data.storeResults(
            slice.begin, slice.end, /*atOnce=*/1,
            [&](Int vector) { return reduceArrivals(vectors, vector); });
      });
    });
    finish();
  }

  /// The data area holds each member's part of this one's shares, and then the
  /// reduced message.
  void twoShot() {
    int64_t reducedAt = slicing.inboxVectors * kVectorBytes;
    auto findInbox = [&](Slice slice) {
      return slice.number.wide() * members * share;
    };
    auto scatter = [&](Slice slice, Int offset) {
      SmallVector<Value> values;
      channel.forEachMember([&](Int member) {
        values.push_back(data.loadInput(
            (slice.begin + member.wide() * share + offset).min(slice.end - 1)));
      });
      auto next = values.begin();
      channel.forEachMember([&](Int member) {
        b.store(*next++, channel.getData(member) +
                             (findInbox(slice) + self.wide() * share + offset) *
                                 kVectorBytes);
      });
    };
    channel.whenAllReleased([&] {
      forEachSlice([&](Slice slice) {
        b.emitFor(b.thread().wide(), share, b.i64(b.numThreads()),
                  [&](Int offset) { scatter(slice, offset); });
        channel.signalSlice(0, slice.number);
      });
      afterRound(0, [&](Slice slice) {
        Slice own = findOwnShare(slice);
        b.forEachInTeam(
            own.begin, own.end, /*atOnce=*/1, type,
            [&](Int vector) {
              return reduceArrivals(share,
                                    findInbox(slice) + (vector - own.begin));
            },
            [&](Int vector, Value value) {
              channel.forEachMember([&](Int member) {
                b.store(value, channel.getData(member) + reducedAt +
                                   vector * kVectorBytes);
              });
            });
        channel.signalSlice(1, slice.number);
      });
      afterRound(1, [&](Slice slice) { storeFrom(slice, area + reducedAt); });
    });
    finish();
  }

  /// The switch reduces this member's shares and writes them to all. What does
  /// not lie in the scratch arena passes through the data area.
  void multimem() {
    Ptr shared =
        b.toGlobal(channel.loadViewField(offsetof(ChannelView, multicastData)));
    Int shift =
        channel.loadViewField(offsetof(ChannelView, scratchToMulticast));
    Int reducedAt = vectors * kVectorBytes;
    Ptr from = spec.readsScratch ? data.getOperand(0) + shift : shared;
    Ptr to =
        spec.writesScratch ? data.getOperand(1) + shift : shared + reducedAt;

    channel.whenAllReleased([&] {
      forEachSlice([&](Slice slice) {
        if (!spec.readsScratch)
          forEachInput(slice, [&](Int vector, Value value) {
            b.store(value, area + vector * kVectorBytes);
          });
        channel.signalSlice(0, slice.number, /*acrossAliases=*/true);
      });
      afterRound(0, [&](Slice slice) {
        Slice own = findOwnShare(slice);
        b.forEachInTeam(
            own.begin, own.end, kCopiesAtOnce,
            VectorType::get(4, b.getF32Type()),
            [&](Int vector) {
              return reduceInSwitch(from + vector * kVectorBytes);
            },
            [&](Int vector, Value words) {
              storeThroughSwitch(words, to + vector * kVectorBytes);
            });
        channel.signalSlice(1, slice.number, /*acrossAliases=*/true);
      });
      afterRound(1, [&](Slice slice) {
        if (!spec.writesScratch)
          storeFrom(slice, area + reducedAt);
      });
    });
    finish();
  }

private:
  struct Slice {
    Int number, begin, end;
  };

  void forEachSlice(function_ref<void(Slice)> body) {
    b.emitFor(b.block(), slices, b.numBlocks(), [&](Int number) {
      Int begin = number.wide() * length;
      body({number, begin, (begin + length).min(vectors)});
    });
  }

  /// A block signals all of its slices before it waits for any.
  void afterRound(int64_t round, function_ref<void(Slice)> body) {
    forEachSlice([&](Slice slice) {
      channel.awaitSlice(round, slice.number, [&] { body(slice); });
    });
  }

  Slice findOwnShare(Slice slice) {
    Int begin = (slice.begin + self.wide() * share).min(slice.end);
    return {slice.number, begin, (begin + share).min(slice.end)};
  }

  void finish() {
    channel.refreshOneSlice(slices);
    channel.finishEpoch();
  }

  void forEachInput(Slice slice, function_ref<void(Int, Value)> use) {
    b.forEachInTeam(
        slice.begin, slice.end, data.limitAtOnce(kCopiesAtOnce), type,
        [&](Int vector) { return data.loadInput(vector); }, use);
  }

  Value reduceArrivals(Int vectorsEach, Int vector) {
    return reduce(b, spec.reduction, members, [&](int64_t member) {
      return b.load(type,
                    area + (vectorsEach * member + vector) * kVectorBytes);
    });
  }

  void storeFrom(Slice slice, Ptr reduced) {
    data.storeResults(slice.begin, slice.end, data.limitAtOnce(kCopiesAtOnce),
                      [&](Int vector) {
                        return b.load(type, reduced + vector * kVectorBytes);
                      });
  }

  /// As four f32, whatever their bits mean.
  Value reduceInSwitch(Ptr from) {
    StringRef form = spec.element.isF32()   ? "v4.f32"
                     : spec.element.isF16() ? "acc::f32.v4.f16x2"
                                            : "acc::f32.v4.bf16x2";
    Type word = spec.element.isF32() ? Type(b.getF32Type()) : b.getI32Type();
    StringRef outputs = spec.element.isF32() ? "=f,=f,=f,=f" : "=r,=r,=r,=r";
    SmallVector<Value> words = b.unpackStruct(
        b.emitAssembly(LLVM::LLVMStructType::getLiteral(
                           b.getContext(), SmallVector<Type>(4, word)),
                       Value(from),
                       ("multimem.ld_reduce.relaxed.sys.global.add." + form +
                        " {$0, $1, $2, $3}, [$4];")
                           .str(),
                       (outputs + ",l,~{memory}").str()));
    for (Value &each : words)
      each = b.createOrFold<LLVM::BitcastOp>(b.getF32Type(), each);
    return b.createVector(words);
  }

  void storeThroughSwitch(Value words, Ptr to) {
    auto operands = llvm::map_to_vector(llvm::seq(4), [&](int index) -> Value {
      return LLVM::ExtractElementOp::create(b, words, Value(b.i32(index)));
    });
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
  Slicing slicing;
  /// In vectors: of a slice, and of the share of it that one member reduces.
  Int length, share;
  Int slices;
};
} // namespace

int64_t AllReduceSpec::getDataBytes() const {
  int64_t vectors = AllReduceData::countMostVectors(*this);
  if (algorithm == Algorithm::Push)
    return kHalves * members * kLines * kPushVectors * kVectorBytes;
  if (algorithm == Algorithm::OneShot)
    return members * vectors * kVectorBytes;
  return (Slicing(*this).inboxVectors + vectors) * kVectorBytes;
}

KernelAttr kernel::generateAllReduce(const Destination &to,
                                     const AllReduceSpec &spec) {
  int64_t threads = spec.algorithm == Algorithm::Push && !spec.norm ? 128 : 512;
  size_t operands = spec.norm ? 5 + spec.norm.getBias() : 2 * spec.parts.size();
  KernelBuilder b(to.module, to.loc, to.name,
                  sizeof(CollectiveParameters) + operands * sizeof(uint64_t),
                  threads);
  if (spec.isDependent)
    b.emitAssembly({}, {}, "griddepcontrol.wait;", "~{memory}");
  switch (spec.algorithm) {
  case Algorithm::Library: {
    AllReduceData data(b, spec);
    data.storeResults([&](Int vector) {
      return b.load(data.getVectorType(),
                    data.getOperand(operands - 1) + vector * kVectorBytes);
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
    AllReduceKernel(b, spec).multimem();
    break;
  }

  int64_t sharedBytes = spec.norm ? threads / kWarpSize * sizeof(float) : 0;
  return KernelAttr::get(b.getContext(), to.name, Slicing(spec).blocks, threads,
                         sharedBytes,
                         /*cluster=*/1, ArrayAttr(), spec.isDependent);
}
