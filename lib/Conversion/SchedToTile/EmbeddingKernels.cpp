//===- EmbeddingKernels.cpp - Lookups and updates of many tables ----------===//
//
// A block of a lookup or an index takes a range of one table's bags. An index
// also links the ids into the chains of TablesAbi.h. Each bucket has one warp
// as its owner, which takes its ids in order, so the chains need no sort and no
// atomics. In an update, the threads of a row's last id sum its gradient along
// the chain, and change the row once.
//
//===----------------------------------------------------------------------===//

#include "Reduce.h"
#include "TableKernel.h"

#include "commfuse-rt/Runtime.h"
#include "llvm/Support/FormatVariadic.h"

#include <set>

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::EmbeddingParameters;
using ::commfuse::abi::EmbeddingTable;
using ::commfuse::abi::Fault;
using ::commfuse::abi::UpdateCounter;

static constexpr int64_t kThreads = 256, kWarps = kThreads / kWarpSize;
static constexpr int64_t kIndexBytes = sizeof(uint32_t);
/// The rows that a thread loads before it uses the first.
static constexpr int64_t kRowsAtOnce = 4, kPart = abi::kRowsPerPartialSum;
/// The ids that a thread and a block of an index sift at a time.
static constexpr int64_t kIdsPerThread = 8, kChunk = kThreads * kIdsPerThread;

namespace {
/// How a table's rows are read. Each that an op has gets its own code.
struct Access {
  CommfuseType type;
  int64_t bytes;

  auto operator<=>(const Access &) const = default;
};

class EmbeddingKernel : TableKernel {
public:
  EmbeddingKernel(const Destination &to, int64_t inlineOperands,
                  const std::set<Access> &accesses)
      : TableKernel(to, Fields::of<EmbeddingParameters>(), inlineOperands,
                    kThreads),
        accesses(accesses) {
    blocks =
        b.parameter(offsetof(EmbeddingParameters, blocksPerTable)).narrow();
    number = (b.block() / blocks).wide();
    block = b.block() % blocks;
    afterInputs = b.parameter(offsetof(EmbeddingParameters, tableCount)) * 3;
    table = b.pointerParameter(offsetof(EmbeddingParameters, tables)) +
            number * sizeof(EmbeddingTable);
    rowBytes = get(offsetof(EmbeddingTable, rowBytes));
  }

  KernelAttr generate(sched::Stage kind) {
    int64_t firstOfBags = kind == sched::Stage::Update ? 0 : 1;
    ids = getOperand(number * 3 + firstOfBags);
    lengths = getOperand(number * 3 + firstOfBags + 1);
    bucketMask = getBucketMask();
    if (kind == sched::Stage::Lookup)
      lookUp();
    else if (kind == sched::Stage::Index)
      writeIndex();
    else
      b.emitIf(loadFault().equals(0), [&] { update(); });
    return describeLaunch(/*blocks=*/1);
  }

private:
  struct Bag {
    Int number, begin, end;
  };

  Int get(size_t field) { return loadField(table, field); }

  Int loadId(Int place) {
    return loadIndex(ids, get(offsetof(EmbeddingTable, idBytes)), place);
  }

  Int loadLength(Int bag) {
    return toCount(
        loadIndex(lengths, get(offsetof(EmbeddingTable, lengthBytes)), bag));
  }

  Int getOwnRow(Int id) { return id - get(offsetof(EmbeddingTable, firstRow)); }
  Int isOwn(Int row) { return row < get(offsetof(EmbeddingTable, ownRows)); }
  Int isMean() { return get(offsetof(EmbeddingTable, isMean)).differs(0); }

  Int encode(Int isBad, Fault kind) {
    return encodeFault(isBad, kind, number,
                       b.parameter(offsetof(EmbeddingParameters, rank)));
  }

  Int isOutside(Int id) { return !(id < get(offsetof(EmbeddingTable, rows))); }

  void forAccess(function_ref<void(VectorType)> body) {
    Int type = get(offsetof(EmbeddingTable, type));
    Int widest = (rowBytes & (b.i64(0) - rowBytes)).min(abi::kTensorAlignment);
    for (Access access : accesses) {
      Type element = access.type == COMMFUSE_F32    ? b.getF32Type()
                     : access.type == COMMFUSE_BF16 ? b.getBF16Type()
                                                    : b.getF16Type();
      b.emitIf(type.equals(access.type) & widest.equals(access.bytes), [&] {
        body(VectorType::get({access.bytes / getElementBytes(element)},
                             element));
      });
    }
  }

  Value splat(Value scalar, VectorType like) {
    return b.createVector(SmallVector<Value>(like.getNumElements(), scalar));
  }

  Value toFloat(Int count) {
    return LLVM::UIToFPOp::create(b, b.getF32Type(), Value(count));
  }

  /// Shares out the block's bags, each in `pieces` pieces. A bag that reaches
  /// past the ids is reported, and counts as empty.
  void forEachPiece(Int pieces, function_ref<void(Bag, Int)> body) {
    Int bags = get(offsetof(EmbeddingTable, bags));
    Int room = get(offsetof(EmbeddingTable, ids)).narrow();
    Int each = (bags + blocks.wide() - 1) / blocks.wide();
    Int first = (block.wide() * each).min(bags),
        last = (first + each).min(bags);
    Int before = sumStrided(b.thread(), first, kThreads,
                            [&](Int bag) { return loadLength(bag); });
    Value base = sumInBlock(before).total;

    auto takeTile = [&](Int tile,
                        ValueRange carried) -> KernelBuilder::Carried {
      Int start = b.wrap(carried.front()), own = tile + b.thread().wide();
      Sums sums = sumInBlock(
          b.wrap(b.emitIfOrZero(own < last, b.getI32Type(),
                                [&]() -> Value { return loadLength(own); })));
      Int end = addCounts(start, sums.running);
      raiseFault(
          max(encode(room < end, Fault::TooLong),
              encode(end.equals(abi::kNegative), Fault::NegativeLength)));
      b.store(end, ends + (b.thread() + 1) * kIndexBytes);
      b.emitIf(b.thread().equals(0), [&] { b.store(start, ends); });
      b.syncTeam();

      Int items = (last - tile).min(kThreads) * pieces;
      b.emitFor(b.thread().wide(), items, b.i64(kThreads), [&](Int item) {
        Int inTile = item / pieces;
        auto loadEnd = [&](Int place) {
          return b.wrap(b.load(b.getI32Type(), ends + place * kIndexBytes));
        };
        Int from = loadEnd(inTile), to = loadEnd(inTile + 1);
        Int fits = !(room < to);
        body({tile + inTile, fits.select(from, 0).wide(),
              fits.select(to, 0).wide()},
             item - inTile * pieces);
      });
      return {addCounts(start, sums.total)};
    };
    b.emitFor(first, last, b.i64(kThreads), base, takeTile);
  }

  Value sumRows(VectorType piece, Int columns, Bag bag) {
    auto add = [&](Int first, ValueRange carried) -> KernelBuilder::Carried {
      SmallVector<Int> found;
      for (int64_t i : llvm::seq(kRowsAtOnce))
        found.push_back(loadId((first + i).min(bag.end - 1)));
      SmallVector<Value> terms;
      Int isBad = b.wrap(carried[1]);
      for (auto [i, id] : llvm::enumerate(found)) {
        Int row = getOwnRow(id);
        isBad = isBad | isOutside(id);
        terms.push_back(b.loadOrZero(piece,
                                     b.toGlobal(columns + row * rowBytes),
                                     isOwn(row) & (first + i < bag.end)));
      }
      Value sum = carried[0];
      for (Value term : terms)
        sum = LLVM::FAddOp::create(b, sum, widen(b, term));
      return {sum, isBad};
    };
    Value zero = LLVM::ZeroOp::create(b, piece.clone(b.getF32Type()));
    auto addPart = [&](Int first,
                       ValueRange carried) -> KernelBuilder::Carried {
      auto part = b.emitFor(first, (first + kPart).min(bag.end),
                            b.i64(kRowsAtOnce), {zero, carried[1]}, add);
      return {LLVM::FAddOp::create(b, carried[0], part[0]), part[1]};
    };
    Value no = b.i1(false);
    auto results =
        b.emitFor(bag.begin, bag.end, b.i64(kPart), {zero, no}, addPart);
    raiseFault(encode(b.wrap(results[1]), Fault::BadId));
    return results[0];
  }

  void lookUp() {
    ends = reserveShared((kThreads + 1) * kIndexBytes);
    Int rows = getOperand(number * 3),
        pooled = getOperand(afterInputs + number);
    forAccess([&](VectorType piece) {
      int64_t bytes = getSizeInBytes(piece);
      forEachPiece(rowBytes / bytes, [&](Bag bag, Int column) {
        Value sum = sumRows(piece, rows + column * bytes, bag);
        Int length = (bag.end - bag.begin).narrow();
        Value result = b.emitChoice(
            isMean() & length.differs(0), sum.getType(),
            [&]() -> Value {
              return LLVM::FDivOp::create(b, sum,
                                          splat(toFloat(length), piece));
            },
            [&] { return sum; });
        b.store(narrow(b, result, piece),
                b.toGlobal(pooled + bag.number * rowBytes + column * bytes));
      });
    });
  }

  /// The words of the table's part of the index.
  Ptr getIndexWord(Int number) {
    Int start = getOperand(afterInputs);
    return b.toGlobal(start + get(offsetof(EmbeddingTable, indexOffset)) +
                      number * kIndexBytes);
  }
  Int getRoom() { return get(offsetof(EmbeddingTable, ids)); }
  Ptr getBagOf(Int place) { return getIndexWord(place.wide()); }
  Ptr getIdCount() { return getIndexWord(getRoom()); }
  Ptr getSeed() { return getIndexWord(getRoom() + 1); }
  Ptr getLink(Int place) { return getIndexWord(getRoom() + 2 + place.wide()); }
  Ptr getHead(Int bucket) {
    return getIndexWord(getRoom() * 2 + 2 + bucket.wide());
  }
  Int loadWord(Ptr word) { return b.wrap(b.load(b.getI32Type(), word)); }

  /// One less than the number of buckets.
  Int getBucketMask() {
    Int mask = max(getRoom(), b.i64(1)).narrow() - 1;
    for (int64_t shift : {1, 2, 4, 8, 16})
      mask = mask | mask / (int64_t{1} << shift);
    return mask;
  }
  Int findBucket(Int row) { return abi::scramble(row.narrow()) & bucketMask; }
  /// Of the warps of a table.
  Int findOwner(Int bucket) { return bucket & (blocks * kWarps - 1); }

  Int getCounter(size_t field) {
    Int all = b.parameter(offsetof(EmbeddingParameters, tableCount));
    return loadField(b.pointerParameter(offsetof(EmbeddingParameters, tables)) +
                         all * sizeof(EmbeddingTable) +
                         number * sizeof(UpdateCounter),
                     field);
  }
  Ptr getUpdateCount() {
    return b.toGlobal(getCounter(offsetof(UpdateCounter, count)));
  }
  Int isFirstOfTable() { return block.equals(0) & b.thread().equals(0); }

  void writeIndex() {
    constexpr int64_t kThreadsPerBag = 4;
    ends = reserveShared((kThreads + 1) * kIndexBytes);
    queue = reserveShared(2 * kChunk * kIndexBytes);
    forEachPiece(b.i64(kThreadsPerBag), [&](Bag bag, Int part) {
      b.emitFor(bag.begin + part, bag.end, b.i64(kThreadsPerBag),
                [&](Int place) {
                  raiseFault(encode(isOutside(loadId(place)), Fault::BadId));
                  b.store(bag.number.narrow(), getBagOf(place));
                });
    });
    Int own = sumStrided(b.thread(), get(offsetof(EmbeddingTable, bags)),
                         kThreads, [&](Int bag) { return loadLength(bag); });
    Int used = sumInBlock(own).total.min(getRoom().narrow());
    b.emitIf(isFirstOfTable(), [&] {
      b.store(used, getIdCount());
      Int count = b.wrap(b.load(b.getI64Type(), getUpdateCount()));
      Int salt = getCounter(offsetof(UpdateCounter, salt));
      b.store(abi::mixIn(salt.narrow(), count.narrow()), getSeed());
    });
    linkIds(used);
  }

  Int broadcast(Int value, Int lane) {
    Int all = b.i32(-1), lastLane = b.i32(kWarpSize - 1);
    return b.wrap(NVVM::ShflOp::create(b, b.getI32Type(), all, value, lane,
                                       lastLane, NVVM::ShflKind::idx,
                                       UnitAttr()));
  }

  /// Puts the ids of the lanes in `matches` at the heads of their chains.
  void push(Int place, Int bucket, Int isMatch, Int matches) {
    auto countBits = [&](Int bits) {
      return b.wrap(LLVM::CtPopOp::create(b, Value(bits)));
    };
    auto compare = [&](Int, ValueRange carried) -> KernelBuilder::Carried {
      Int left = b.wrap(carried[0]), lane = countBits((left - 1) & !left);
      Int isSame = broadcast(bucket, lane).equals(bucket);
      Int theirs = broadcast(place, lane) + 1;
      return {left & (left - 1),
              (isSame & (lane < b.lane())).select(theirs, b.wrap(carried[1])),
              b.wrap(carried[2]) | (isSame & (b.lane() < lane))};
    };
    Value head = b.loadOrZero(b.getI32Type(), getHead(bucket), isMatch);
    Value no = b.i1(false);
    auto found = b.emitFor(b.i32(0), countBits(matches), b.i32(1),
                           {Value(matches), head, no}, compare);
    b.syncWarp();
    b.emitIf(isMatch, [&] { b.store(found[1], getLink(place)); });
    b.emitIf(isMatch & !b.wrap(found[2]),
             [&] { b.store(place + 1, getHead(bucket)); });
    b.syncWarp();
  }

  void pushQueued(Int queued) {
    b.emitFor(b.i32(0), queued, b.i32(kWarpSize), [&](Int first) {
      Int entry = first + b.lane();
      Int place = loadWord(queue + entry.min(queued - 1) * kIndexBytes);
      Int bucket = findBucket(getOwnRow(loadId(place)));
      Int isMatch = (entry < queued) & (bucket % kWarps).equals(b.warp());
      Int all = b.i32(-1);
      Int matches = b.wrap(NVVM::VoteSyncOp::create(
          b, b.getI32Type(), all, isMatch, NVVM::VoteSyncKind::ballot));
      b.emitIf(matches.differs(0),
               [&] { push(place, bucket, isMatch, matches); });
    });
  }

  /// Appends the places of the block's ids in one chunk, in their order.
  /// Returns the queue's new length.
  Int enqueue(Int chunk, Int used, Int queued) {
    Int first = chunk + b.thread() * kIdsPerThread;
    Int coming = ids + (first + kChunk).min(used - 1).wide() *
                           get(offsetof(EmbeddingTable, idBytes));
    b.emitAssembly(Type(), Value(coming), "prefetch.global.L1 [$0];", "l");
    SmallVector<Int> isKept;
    Int count = b.i32(0);
    for (int64_t i : llvm::seq(kIdsPerThread)) {
      Int row = getOwnRow(loadId((first + i).min(used - 1)));
      isKept.push_back((first + i < used) & isOwn(row) &
                       (findOwner(findBucket(row)) / kWarps).equals(block));
      count = isKept.back().select(count + 1, count);
    }
    Sums sums = sumInBlock(count);
    Int entry = queued + sums.running - count;
    for (int64_t i : llvm::seq(kIdsPerThread)) {
      b.emitIf(isKept[i],
               [&] { b.store(first + i, queue + entry * kIndexBytes); });
      entry = isKept[i].select(entry + 1, entry);
    }
    return queued + sums.total;
  }

  /// A block first queues the ids of all its warps, so that each finds several
  /// of its own at a time.
  void linkIds(Int used) {
    Int owners = (blocks * kWarps).wide();
    b.emitFor((block * kWarps + b.warp()).wide() + b.lane().wide() * owners,
              bucketMask.wide() + 1, owners * kWarpSize,
              [&](Int bucket) { b.store(b.i32(0), getHead(bucket)); });
    auto takeChunk = [&](Int step,
                         ValueRange carried) -> KernelBuilder::Carried {
      Int chunk = step * kChunk;
      Int queued = enqueue(chunk, used, b.wrap(carried.front()));
      Int canWait = (queued < kChunk) & (chunk + kChunk < used);
      b.emitIf(!canWait, [&] {
        b.syncTeam();
        pushQueued(queued);
      });
      return {canWait.select(queued, 0)};
    };
    Int zero = b.i32(0), chunks = used.divideCeil(kChunk);
    b.emitFor(zero, chunks, b.i32(1), Value(zero), takeChunk);
  }

  /// The first link from `start` on that leads to `id`, or zero.
  Int findInChain(Int start, Int id) {
    auto isOther = [&](Int link) {
      return b.wrap(
          b.emitIfOrZero(link.differs(0), b.getI1Type(), [&]() -> Value {
            return loadId(link - 1).differs(id);
          }));
    };
    auto found = b.emitWhile(
        Value(start),
        [&](ValueRange links) { return isOther(b.wrap(links[0])); },
        [&](ValueRange links) -> KernelBuilder::Carried {
          return {loadWord(getLink(b.wrap(links[0]) - 1))};
        });
    return b.wrap(found.front());
  }

  /// One piece of the gradient of the row whose last id is at `place`.
  Value sumGradients(VectorType piece, Int columns, Int place, Int id) {
    Value zero = LLVM::ZeroOp::create(b, piece.clone(b.getF32Type()));
    Value one = LLVM::ConstantOp::create(b, b.getF32FloatAttr(1));
    auto addTerm = [&](ValueRange carried) -> KernelBuilder::Carried {
      Int link = b.wrap(carried[0]), terms = b.wrap(carried[1]);
      Value total = carried[2], part = carried[3];
      Int bag = loadWord(getBagOf(link - 1)).wide();
      Value weight = b.emitChoice(
          isMean(), b.getF32Type(),
          [&]() -> Value {
            return LLVM::FDivOp::create(b, one, toFloat(loadLength(bag)));
          },
          [&] { return one; });
      Value slope =
          widen(b, b.load(piece, b.toGlobal(columns + bag * rowBytes)));
      Value isFull = (terms % kPart).equals(0);
      total = LLVM::SelectOp::create(
          b, isFull, LLVM::FAddOp::create(b, total, part), total);
      part = LLVM::FAddOp::create(
          b, LLVM::SelectOp::create(b, isFull, zero, part),
          LLVM::FMulOp::create(b, splat(weight, piece), slope));
      return {findInChain(loadWord(getLink(link - 1)), id), terms + 1, total,
              part};
    };
    Value first = place + 1, none = b.i32(0);
    auto sums = b.emitWhile(
        {first, none, zero, zero},
        [&](ValueRange carried) { return b.wrap(carried[0]).differs(0); },
        addTerm);
    return LLVM::FAddOp::create(b, sums[2], sums[3]);
  }

  /// Rounds away from zero with a chance that keeps the expected value. The
  /// result is an f32 that `element` holds exactly.
  Value roundStochastically(Value value, Int random, Type element) {
    constexpr int64_t kSign = 0x80000000, kInfinity = 0x7F800000,
                      kLeastNormalF16 = 0x38800000;
    int64_t dropped = element.isF16() ? 0x1FFF : 0xFFFF;
    auto toBits = [&](Value real) {
      return b.wrap(LLVM::BitcastOp::create(b, b.getI32Type(), real));
    };
    auto toReal = [&](Int bits) -> Value {
      return LLVM::BitcastOp::create(b, b.getF32Type(), Value(bits));
    };
    Int bits = toBits(value), magnitude = bits & (kSign - 1),
        rounded = magnitude;
    // This gives the subnormal numbers of f16 one exponent.
    Value lift =
        toReal((magnitude < kLeastNormalF16).select(b.i32(kLeastNormalF16), 0));
    if (element.isF16())
      rounded = toBits(LLVM::FAddOp::create(b, toReal(rounded), lift));
    rounded = (rounded + (random & dropped)) & ~dropped;
    if (element.isF16())
      rounded = toBits(LLVM::FSubOp::create(b, toReal(rounded), lift));
    return toReal(
        (magnitude < kInfinity).select(rounded | (bits & kSign), bits));
  }

  void updatePiece(VectorType piece, Int place, Int id, Int column) {
    int64_t bytes = getSizeInBytes(piece), width = piece.getNumElements();
    Value slope = sumGradients(
        piece, getOperand(number * 3 + 2) + column * bytes, place, id);
    Value rate =
        b.load(b.getF32Type(), b.toGlobal(getOperand(afterInputs + 1)));
    Ptr at = b.toGlobal(getOperand(afterInputs + 2 + number) +
                        getOwnRow(id) * rowBytes + column * bytes);
    Value step = LLVM::FMulOp::create(b, splat(rate, piece), slope);
    Value value = LLVM::FSubOp::create(b, widen(b, b.load(piece, at)), step);
    if (Type element = piece.getElementType(); !element.isF32()) {
      Int key = abi::mixIn(loadWord(getSeed()), id.narrow());
      SmallVector<Value> rounded;
      for (int64_t i : llvm::seq(width))
        rounded.push_back(roundStochastically(
            LLVM::ExtractElementOp::create(b, value, Value(b.i32(i))),
            abi::mixIn(key, column.narrow() * width + i), element));
      value = b.createVector(rounded);
    }
    b.store(narrow(b, value, piece), at);
  }

  void update() {
    b.emitIf(isFirstOfTable(), [&] {
      Int count = b.wrap(b.load(b.getI64Type(), getUpdateCount())) + 1;
      b.store(count, getUpdateCount());
      b.store(count,
              b.toGlobal(getCounter(offsetof(UpdateCounter, hostCount))));
    });
    Int used = loadWord(getIdCount()).wide();
    forAccess([&](VectorType piece) {
      Int pieces = rowBytes / getSizeInBytes(piece);
      b.emitFor((block * kThreads + b.thread()).wide(), used * pieces,
                blocks.wide() * kThreads, [&](Int item) {
                  Int place = (item / pieces).narrow(), id = loadId(place);
                  b.emitIf(isOwn(getOwnRow(id)), [&] {
                    Int head = loadWord(getHead(findBucket(getOwnRow(id))));
                    b.emitIf(findInChain(head, id).equals(place + 1), [&] {
                      updatePiece(piece, place, id,
                                  item - place.wide() * pieces);
                    });
                  });
                });
    });
  }

  const std::set<Access> &accesses;
  /// The table's number and entry, its blocks, and which of them this is.
  Int number, blocks, block;
  Ptr table;
  Int rowBytes, ids, lengths, bucketMask;
  /// The operand after the three of each table.
  Int afterInputs;
  /// Where the bags of a tile begin and end.
  Ptr ends;
  /// The places of ids that this block has yet to link.
  Ptr queue;
};
} // namespace

NamedAttrList kernel::generateKernels(sched::EmbeddingOp op,
                                      KernelCache cache) {
  // Each block sums the lengths before its own, and each of an index reads all
  // ids. So more blocks than fill a GPU would only add work.
  constexpr int64_t kMostBlocks = 2048, kMostOfOneTable = 256, kIdsPerWarp = 16;
  sched::Stage kind = op.getStage();
  bool updates = kind == sched::Stage::Update;
  int64_t tables = op.getTables().size(), blocks = 1;
  std::set<Access> accesses;
  for (int64_t index : llvm::seq(tables)) {
    auto inputType = [&](int64_t place) {
      return cast<ShapedType>(op.getBuffers()[3 * index + place].getType());
    };
    ShapedType rows = inputType(updates ? 2 : 0);
    Type element = rows.getElementType();
    int64_t rowBytes = rows.getShape().back() * getElementBytes(element);
    Access access{llvm::to_underlying(*findElementType(element)),
                  getWidestAccess(rowBytes)};
    if (kind != sched::Stage::Index)
      accesses.insert(access);
    int64_t items = inputType(updates ? 0 : 2).getNumElements();
    blocks = std::max(
        blocks, kind == sched::Stage::Index
                    ? std::max(items / kThreads, inputType(1).getNumElements() /
                                                     (kWarps * kIdsPerWarp))
                    : items * (rowBytes / access.bytes) / kThreads);
  }
  blocks = llvm::bit_floor<uint64_t>(
      std::min({blocks, updates ? kMostBlocks : kMostOfOneTable,
                std::max<int64_t>(kMostBlocks / tables, 1)}));

  int64_t inlineOperands = abi::countInlineOperands(op.getNumOperands());
  std::string name =
      llvm::formatv("embedding_{0}_p{1}", stringifyStage(kind), inlineOperands);
  for (Access access : accesses)
    name += llvm::formatv("_t{0}x{1}", access.type, access.bytes);
  KernelAttr kernel = cache(name, [&](const Destination &to) {
    return EmbeddingKernel(to, inlineOperands, accesses).generate(kind);
  });
  NamedAttrList kernels = generateSpillKernel(op.getNumOperands(), cache);
  kernels.set("main", KernelAttr::get(op.getContext(), kernel.getSymbol(),
                                      tables * blocks, kThreads,
                                      kernel.getSharedBytes(), /*cluster=*/1,
                                      ArrayAttr(), /*dependent=*/false));
  return kernels;
}
