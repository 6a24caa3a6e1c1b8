//===- EmbeddingKernels.cpp - Lookups and updates of many tables ----------===//
//
// A block of a lookup or an index takes a range of one table's bags. In an
// update every row has one warp as its owner, which applies the row's steps in
// the order of the ids. So the bits are the same on every run, with no sort. A
// block first queues the ids of all its warps, so that each finds several of
// its own at a time.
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

static constexpr int64_t kThreads = 256, kWarps = kThreads / kWarpSize;
static constexpr int64_t kIndexBytes = sizeof(uint32_t);
/// The rows that a thread loads before it uses the first.
static constexpr int64_t kRowsAtOnce = 4;
/// The ids that a thread and a block of an update sift at a time.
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

  KernelAttr generate(LaunchKind kind) {
    int64_t firstOfBags = kind == LaunchKind::EmbeddingUpdate ? 0 : 1;
    ids = getOperand(number * 3 + firstOfBags);
    lengths = getOperand(number * 3 + firstOfBags + 1);
    if (kind == LaunchKind::EmbeddingLookup)
      lookUp();
    else if (kind == LaunchKind::EmbeddingIndex)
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
    Value no = b.i1(false);
    auto results =
        b.emitFor(bag.begin, bag.end, b.i64(kRowsAtOnce), {zero, no}, add);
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

  Ptr getIndexEntry(Int place) {
    Int start = getOperand(afterInputs);
    return b.toGlobal(start + get(offsetof(EmbeddingTable, indexOffset)) +
                      place * kIndexBytes);
  }

  Ptr getIdCount() { return getIndexEntry(get(offsetof(EmbeddingTable, ids))); }

  void writeIndex() {
    constexpr int64_t kThreadsPerBag = 4;
    ends = reserveShared((kThreads + 1) * kIndexBytes);
    forEachPiece(b.i64(kThreadsPerBag), [&](Bag bag, Int part) {
      b.emitFor(bag.begin + part, bag.end, b.i64(kThreadsPerBag),
                [&](Int place) {
                  raiseFault(encode(isOutside(loadId(place)), Fault::BadId));
                  b.store(bag.number.narrow(), getIndexEntry(place));
                });
      Int isLast = (bag.number + 1).equals(get(offsetof(EmbeddingTable, bags)));
      b.emitIf(isLast & part.equals(0),
               [&] { b.store(bag.end.narrow(), getIdCount()); });
    });
  }

  /// Of the warps of a table. Ids with a common stride must not meet.
  Int findOwner(Int row) {
    constexpr int64_t kGoldenRatio = 0x9E3779B1;
    return row.narrow() * kGoldenRatio / (1 << 20) & (blocks * kWarps - 1);
  }

  Value broadcast(Value value, Int lane) {
    Int all = b.i32(-1), lastLane = b.i32(kWarpSize - 1);
    return NVVM::ShflOp::create(b, value.getType(), all, value, lane, lastLane,
                                NVVM::ShflKind::idx, UnitAttr());
  }

  struct Step {
    Int isValid, row, bag;
    Value scale;
  };

  /// Steps on one row follow each other in registers.
  void apply(VectorType piece, ArrayRef<Step> steps) {
    int64_t bytes = getSizeInBytes(piece);
    Int rows = getOperand(afterInputs + 2 + number);
    Int gradients = getOperand(number * 3 + 2);
    Int first = b.lane().wide() * bytes;
    b.emitFor(first, rowBytes, b.i64(kWarpSize * bytes), [&](Int column) {
      auto locate = [&](Int start, Int row) {
        return b.toGlobal(start + row * rowBytes + column);
      };
      SmallVector<Value> values, slopes;
      for (const Step &step : steps) {
        values.push_back(
            b.loadOrZero(piece, locate(rows, step.row), step.isValid));
        slopes.push_back(
            b.loadOrZero(piece, locate(gradients, step.bag), step.isValid));
      }
      for (size_t i : llvm::seq(steps.size())) {
        const Step &step = steps[i];
        Value value = values[i];
        for (size_t earlier : llvm::seq(i))
          value = LLVM::SelectOp::create(
              b, Value(steps[earlier].row.equals(step.row)), values[earlier],
              value);
        Value scale = splat(step.scale, piece);
        Value change = LLVM::FMulOp::create(b, scale, widen(b, slopes[i]));
        values[i] =
            narrow(b, LLVM::FSubOp::create(b, widen(b, value), change), piece);
        b.emitIf(step.isValid,
                 [&] { b.store(values[i], locate(rows, step.row)); });
      }
    });
  }

  /// For the lanes whose id, at `place`, is this warp's.
  void applyMatches(VectorType piece, Int place, Int isMatch, Int matches,
                    Value rate) {
    Int bag = b.wrap(
        b.loadOrZero(b.getI32Type(), getIndexEntry(place.wide()), isMatch));
    Value scale = b.emitChoice(
        isMatch & isMean(), b.getF32Type(),
        [&]() -> Value {
          return LLVM::FDivOp::create(b, rate, toFloat(loadLength(bag)));
        },
        [&] { return rate; });
    auto countBits = [&](Int bits) {
      return b.wrap(LLVM::CtPopOp::create(b, Value(bits)));
    };
    auto takeSome = [&](Int, ValueRange carried) -> KernelBuilder::Carried {
      Int left = b.wrap(carried.front());
      SmallVector<Step> steps;
      while (steps.size() < kRowsAtOnce) {
        Int isValid = left.differs(0);
        Int lane = isValid.select(countBits((left - 1) & !left), 0);
        Int row = getOwnRow(loadId(b.wrap(broadcast(place, lane))));
        Int itsBag = b.wrap(broadcast(bag, lane)).wide();
        steps.push_back({isValid, row, itsBag, broadcast(scale, lane)});
        left = left & (left - 1);
      }
      apply(piece, steps);
      return {left};
    };
    Int count = countBits(matches);
    b.emitFor(b.i32(0), count, b.i32(kRowsAtOnce), Value(matches), takeSome);
  }

  void applyQueued(VectorType piece, Int queued) {
    Value rate =
        b.load(b.getF32Type(), b.toGlobal(getOperand(afterInputs + 1)));
    b.emitFor(b.i32(0), queued, b.i32(kWarpSize), [&](Int first) {
      Int entry = first + b.lane();
      Int place = b.wrap(
          b.load(b.getI32Type(), queue + entry.min(queued - 1) * kIndexBytes));
      Int owner = findOwner(getOwnRow(loadId(place)));
      Int isMatch = (entry < queued) & (owner % kWarps).equals(b.warp());
      Int all = b.i32(-1);
      Int matches = b.wrap(NVVM::VoteSyncOp::create(
          b, b.getI32Type(), all, isMatch, NVVM::VoteSyncKind::ballot));
      b.emitIf(matches.differs(0),
               [&] { applyMatches(piece, place, isMatch, matches, rate); });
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
                       (findOwner(row) / kWarps).equals(block));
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

  void update() {
    queue = reserveShared(2 * kChunk * kIndexBytes);
    Int hasBags = get(offsetof(EmbeddingTable, bags)).differs(0);
    Int used = b.wrap(b.loadOrZero(b.getI32Type(), getIdCount(), hasBags));
    auto takeChunk = [&](Int step,
                         ValueRange carried) -> KernelBuilder::Carried {
      Int chunk = step * kChunk;
      Int queued = enqueue(chunk, used, b.wrap(carried.front()));
      Int canWait = (queued < kChunk) & (chunk + kChunk < used);
      b.emitIf(!canWait, [&] {
        b.syncTeam();
        forAccess([&](VectorType piece) { applyQueued(piece, queued); });
      });
      return {canWait.select(queued, 0)};
    };
    Int zero = b.i32(0), chunks = used.divideCeil(kChunk);
    b.emitFor(zero, chunks, b.i32(1), Value(zero), takeChunk);
  }

  const std::set<Access> &accesses;
  /// The table's number and entry, its blocks, and which of them this is.
  Int number, blocks, block;
  Ptr table;
  Int rowBytes, ids, lengths;
  /// The operand after the three of each table.
  Int afterInputs;
  /// Where the bags of a tile begin and end.
  Ptr ends;
  /// The places of ids whose rows this block has yet to update.
  Ptr queue;
};
} // namespace

void kernel::addEmbeddingKernel(LaunchOp launch, KernelCache cache) {
  // Each block sums the lengths before its own, and each of an update reads all
  // ids. So more blocks than fill a GPU would only add work.
  constexpr int64_t kMostBlocks = 2048, kMostOfOneTable = 256, kIdsPerWarp = 16;
  LaunchKind kind = launch.getKind();
  bool updates = kind == LaunchKind::EmbeddingUpdate;
  int64_t tables = launch.getTablesAttr().size(), blocks = 1;
  std::set<Access> accesses;
  for (int64_t index : llvm::seq(tables)) {
    auto inputType = [&](int64_t place) {
      return cast<ShapedType>(launch.getInputs()[3 * index + place].getType());
    };
    ShapedType rows = inputType(updates ? 2 : 0);
    Type element = rows.getElementType();
    int64_t rowBytes = rows.getShape().back() * getElementBytes(element);
    Access access{element.isF32()    ? COMMFUSE_F32
                  : element.isBF16() ? COMMFUSE_BF16
                                     : COMMFUSE_F16,
                  getWidestAccess(rowBytes)};
    if (kind != LaunchKind::EmbeddingIndex)
      accesses.insert(access);
    int64_t pieces =
        kind == LaunchKind::EmbeddingLookup ? rowBytes / access.bytes : 1;
    blocks = std::max(
        blocks, updates ? inputType(0).getNumElements() / (kWarps * kIdsPerWarp)
                        : inputType(2).getNumElements() * pieces / kThreads);
  }
  blocks = llvm::bit_floor<uint64_t>(std::min(
      {blocks, kMostOfOneTable, std::max<int64_t>(kMostBlocks / tables, 1)}));

  int64_t inlineOperands = abi::countInlineOperands(launch.getNumOperands());
  std::string name =
      llvm::formatv("{0}_p{1}", stringifyLaunchKind(kind), inlineOperands);
  for (Access access : accesses)
    name += llvm::formatv("_t{0}x{1}", access.type, access.bytes);
  KernelAttr kernel = cache(name, [&](const Destination &to) {
    return EmbeddingKernel(to, inlineOperands, accesses).generate(kind);
  });
  launch.setKernelAttr(KernelAttr::get(
      launch.getContext(), kernel.getSymbol(), tables * blocks, kThreads,
      kernel.getSharedBytes(), /*cluster=*/1, ArrayAttr()));
}
