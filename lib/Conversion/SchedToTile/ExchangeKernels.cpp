//===- ExchangeKernels.cpp - Kernels that move many tables ----------------===//
//
// Each warp takes one slice of the rows that pass between this member and one
// other, and finds its place from the headers.
//
//===----------------------------------------------------------------------===//

#include "Channel.h"
#include "TableKernel.h"
#include "Transforms/Bufferize/Views.h"

#include "commfuse/Dialect/CommFuse/Tables.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::ChannelMember;
using ::commfuse::abi::ChannelView;
using ::commfuse::abi::CountedTable;
using ::commfuse::abi::ExchangeHeader;
using ::commfuse::abi::ExchangeParameters;
using ::commfuse::abi::ExchangePart;
using ::commfuse::abi::ExchangeSlice;
using ::commfuse::abi::Fault;
using ::commfuse::abi::PeerFlags;
using ::commfuse::abi::ScaledBytes;

static constexpr int64_t kExchangeThreads = 512, kMostBlocks = 64;
static constexpr int64_t kAlignment = ::commfuse::abi::kTensorAlignment;

namespace {
enum class Stage { Peer, Count, Pack, Unpack };

struct ExchangeSpec {
  int64_t members, inlineOperands;
  bool hasHeaders;
  /// Whether a whole block should sum one member's counts, and not a warp.
  bool hasManyCounts = false;
  bool hasRuns = false;
};

class ExchangeKernel : TableKernel {
public:
  ExchangeKernel(const Destination &to, const ExchangeSpec &spec)
      : TableKernel(to, Fields::of<ExchangeParameters>(), spec.inlineOperands,
                    kExchangeThreads),
        spec(spec),
        index(b.parameter(offsetof(ExchangeParameters, index)).narrow()),
        headers(b.parameter(offsetof(ExchangeParameters, headers))),
        tableCount(b.parameter(offsetof(ExchangeParameters, tableCount))),
        partCount(b.parameter(offsetof(ExchangeParameters, partCount))) {}

  KernelAttr generate(Stage stage) {
    if (stage == Stage::Peer)
      exchangeOverChannel();
    else if (stage == Stage::Count)
      writeHeaders();
    else if (stage == Stage::Pack)
      b.emitIf(!checkHeaders(), [&] { send(); });
    else
      receive(checkHeaders());
    return describeLaunch(kMostBlocks);
  }

private:
  /// Bytes whose runs, unless `run` is zero, take turns with the other
  /// members'.
  struct Place {
    Int start, run;
  };

  struct Slice {
    /// The other end of the transfer.
    Int member;
    Int number, partNumber;
    Ptr part;
  };

  void exchangeOverChannel() {
    Ptr view = b.pointerParameter(offsetof(ExchangeParameters, view));
    channel.emplace(b, view, b.parameter(offsetof(ExchangeParameters, op)),
                    spec.members);
    channel->announce(b.parameter(offsetof(ExchangeParameters, batch)));
    headers = getData(index);
    auto movePayload = [&] {
      Int isBad = checkHeaders();
      b.emitIf(!isBad, [&] { send(); });
      // A vote is over, unless a failure must wait until all know its cause.
      b.emitIf(partCount.differs(0) | isBad, [&] {
        channel->afterBarrier(offsetof(PeerFlags, arrived), [&] {
          receive(isBad);
          if (spec.hasHeaders)
            b.emitIf(isBad, [&] { failIfBatchesDiffer(view); });
        });
      });
    };
    channel->whenAllReleased([&] {
      if (!spec.hasHeaders)
        return movePayload();
      writeHeaders();
      channel->afterBarrier(offsetof(PeerFlags, reduced), movePayload);
    });
    channel->finishEpoch();
    b.emitIf(b.thread().equals(0), [&] {
      raiseFault(channel->passOnFailure().select(b.i64(abi::kGaveUp), 0));
    });
  }

  Int getData(Int member) {
    return b.wrap(LLVM::PtrToIntOp::create(b, b.getI64Type(),
                                           Value(channel->getData(member))));
  }

  Int getHeaderOffset(Int member) {
    return member.wide() *
           b.parameter(offsetof(ExchangeParameters, headerBytes));
  }

  Int getRowsOffset(Int table, Int receiver) {
    return (table * spec.members + receiver.wide()) * sizeof(uint32_t) +
           sizeof(ExchangeHeader);
  }

  Int loadHeaderField(Int member, size_t offset) {
    return b.wrap(
        b.load(b.getI64Type(),
               b.toGlobal(headers + getHeaderOffset(member) + offset)));
  }

  Int loadRows(Int table, Int sender, Int receiver) {
    Int offset = getHeaderOffset(sender) + getRowsOffset(table, receiver);
    return b.wrap(b.load(b.getI32Type(), b.toGlobal(headers + offset)));
  }

  Ptr getTable(Int table) {
    return b.pointerParameter(offsetof(ExchangeParameters, tables)) +
           table * sizeof(CountedTable);
  }

  Ptr getPart(Int part) {
    return b.pointerParameter(offsetof(ExchangeParameters, parts)) +
           part.wide() * sizeof(ExchangePart);
  }

  Int getRank(Int member) {
    return b.wrap(b.loadInvariant(
        b.getI32Type(),
        b.pointerParameter(offsetof(ExchangeParameters, ranks)) +
            member * sizeof(uint32_t)));
  }

  /// Writes at `offset` of this member's header, wherever that is read. The
  /// `threads` that have the value share the work.
  void publish(Value value, Int offset, Int thread, int64_t threads) {
    Int own = getHeaderOffset(index) + offset;
    b.emitFor(thread, b.i32(channel ? spec.members : 1), b.i32(threads),
              [&](Int member) {
                b.store(
                    value,
                    b.toGlobal((channel ? getData(member) : headers) + own));
              });
  }

  void writeHeaders() {
    b.emitIf(b.block().equals(0) & b.thread().equals(0), [&] {
      Int fault = loadFault(), zero = b.i32(0);
      publish(fault, b.i64(offsetof(ExchangeHeader, fault)), zero, 1);
      publish(b.parameter(offsetof(ExchangeParameters, batch)),
              b.i64(offsetof(ExchangeHeader, batch)), zero, 1);
    });
    int64_t threads = spec.hasManyCounts ? kExchangeThreads : kWarpSize;
    Int thread = b.thread() % threads;
    forEachItem(tableCount, threads, [&](Int number, Int member) {
      Ptr table = getTable(number);
      Int counts = getOperand(loadField(table, offsetof(CountedTable, counts)));
      Int bytes = loadField(table, offsetof(CountedTable, countBytes));
      Int each = loadField(table, offsetof(CountedTable, countsPerMember));
      Int first = loadField(table, offsetof(CountedTable, isShared))
                      .equals(0)
                      .select(member.wide() * each, 0);
      Int own = sumStrided(thread, each, threads, [&](Int place) {
        return toCount(loadIndex(counts, bytes, first + place));
      });
      Int rows = (spec.hasManyCounts ? sumInBlock(own) : sumInWarp(own)).total;
      publish(rows, getRowsOffset(number, member), thread, threads);
    });
  }

  /// Shares out each number below `count`, with each member, among the grid's
  /// teams of `threads`. Members start at different peers, to spread the load.
  void forEachItem(Int count, int64_t threads,
                   function_ref<void(Int, Int)> body) {
    // Neighbouring items go to different blocks, which may be few.
    Int first = b.thread() / threads * b.numBlocks() + b.block();
    Int end = count.narrow() * spec.members;
    b.emitFor(first, end, b.numBlocks() * (kExchangeThreads / threads),
              [&](Int item) {
                body((item / spec.members).wide(),
                     (item + index + 1) % spec.members);
              });
  }

  Int hasOtherBatch(Int member) {
    Int first = loadHeaderField(b.i32(0), offsetof(ExchangeHeader, batch));
    return first.differs(
        loadHeaderField(member, offsetof(ExchangeHeader, batch)));
  }

  Int checkTable(Int number, Int member) {
    Ptr table = getTable(number);
    Int isShared =
        loadField(table, offsetof(CountedTable, isShared)).differs(0);
    Int zero = b.i32(0), members = b.i32(spec.members);
    Int sent = sumStrided(zero, isShared.select(b.i32(1), members), 1,
                          [&](Int to) { return loadRows(number, member, to); });
    Int received = sumStrided(zero, members, 1, [&](Int from) {
      return loadRows(number, from, member);
    });
    Int rows = loadField(table, offsetof(CountedTable, rows));
    Int isExact = loadField(table, offsetof(CountedTable, isExact)).differs(0);
    Int capacity = loadField(table, offsetof(CountedTable, capacity));
    Int rank = getRank(member), word = b.i64(0);
    for (auto [isBad, kind] :
         {std::pair(sent.equals(abi::kNegative), Fault::NegativeCount),
          {(rows < sent.wide()) | (isExact & rows.differs(sent.wide())),
           Fault::WrongTotal},
          {capacity < received.wide(), Fault::BeyondCapacity}})
      word = max(word, encodeFault(isBad, kind, number, rank));
    return word;
  }

  /// Whether the headers show bad input. Every block of every member agrees.
  Int checkHeaders() {
    if (!spec.hasHeaders)
      return b.i1(false);
    auto check = [&](Int item, ValueRange worst) -> KernelBuilder::Carried {
      Int number = (item / spec.members).wide(), member = item % spec.members;
      Value word = b.emitChoice(
          number < tableCount, b.getI64Type(),
          [&]() -> Value { return checkTable(number, member); },
          [&]() -> Value {
            Int earlier =
                loadHeaderField(member, offsetof(ExchangeHeader, fault));
            Int differs = hasOtherBatch(member);
            return max(earlier, encodeFault(differs, Fault::OtherBatch,
                                            b.i32(0), getRank(member)));
          });
      return {max(b.wrap(worst.front()), b.wrap(word))};
    };
    Int end = (tableCount.narrow() + 1) * spec.members;
    Int word = b.wrap(b.emitFor(b.thread(), end, b.i32(kExchangeThreads),
                                Value(b.i64(0)), check)
                          .front());
    b.emitIf(b.block().equals(0), [&] { raiseFault(word); });
    return b.syncTeamAny(word.differs(0));
  }

  /// Ranks with other batches may go on to other ops, so none should wait.
  void failIfBatchesDiffer(Ptr view) {
    Ptr own =
        view + offsetof(ChannelView, members) + index * sizeof(ChannelMember);
    Int op = b.parameter(offsetof(ExchangeParameters, op));
    b.emitIf(b.thread() < spec.members, [&] {
      b.emitIf(hasOtherBatch(b.thread()), [&] {
        Int word = (op + 1) * (int64_t{1} << abi::kFailedOpShift) |
                   getRank(b.thread()).wide();
        Int failure = loadField(own, offsetof(ChannelMember, failure));
        b.emitAssembly(Type(), {Value(failure), Value(word)},
                       "st.relaxed.sys.global.u64 [$0], $1;", "l,l,~{memory}");
      });
    });
  }

  Int loadScaled(Ptr part, size_t offset) {
    Int fixed = loadField(part, offset + offsetof(ScaledBytes, fixed));
    return fixed + loadField(part, offset + offsetof(ScaledBytes, perBatch)) *
                       b.parameter(offsetof(ExchangeParameters, batch));
  }

  Int getRows(Ptr part, Int sender, Int receiver) {
    if (!spec.hasHeaders)
      return b.i32(1);
    Int table = loadField(part, offsetof(ExchangePart, table));
    return b.wrap(b.emitChoice(
        table.equals(abi::kOneRowEach), b.getI32Type(),
        [&]() -> Value { return b.i32(1); },
        [&]() -> Value { return loadRows(table, sender, receiver); }));
  }

  Int toBytes(Ptr part, Int rows) {
    return rows.wide() * loadScaled(part, offsetof(ExchangePart, row));
  }

  /// For a whole warp.
  Int sumBelow(Int end, function_ref<Int(Int)> getTerm) {
    return sumInWarp(sumStrided(b.lane(), end, kWarpSize, getTerm)).total;
  }

  /// The bytes that `receiver` gets from the members below `sender`.
  Int findInResult(Ptr part, Int sender, Int receiver) {
    if (!spec.hasHeaders)
      return toBytes(part, sender);
    return toBytes(part, sumBelow(sender, [&](Int earlier) {
                     return getRows(part, earlier, receiver);
                   }));
  }

  /// `member`'s rows in an operand, which start at `offset` unless it has runs.
  Place locate(Int operand, Ptr part, size_t runField, Int member, Int offset) {
    Int start = getOperand(operand);
    if (!spec.hasRuns)
      return {start + offset, b.i64(0)};
    Int run = loadScaled(part, runField);
    return {start + run.equals(0).select(offset, member.wide() * run), run};
  }

  Place locateInResult(const Slice &slice, Int sender, Int offset) {
    return locate(partCount + slice.partNumber, slice.part,
                  offsetof(ExchangePart, resultRun), sender, offset);
  }

  Int findInMessage(const Slice &slice, size_t box, Int sender, Int receiver) {
    Int pieces = sumBelow(slice.partNumber, [&](Int earlier) {
      Ptr part = getPart(earlier);
      Int bytes = toBytes(part, getRows(part, sender, receiver));
      return bytes.divideCeil(kAlignment).narrow();
    });
    return b.parameter(box) + pieces.wide() * kAlignment +
           slice.member.wide() *
               b.parameter(offsetof(ExchangeParameters, messageStride));
  }

  void forEachSlice(function_ref<void(const Slice &)> body) {
    Int count = b.parameter(offsetof(ExchangeParameters, sliceCount));
    forEachItem(count, kWarpSize, [&](Int number, Int member) {
      Ptr entry = b.pointerParameter(offsetof(ExchangeParameters, slices)) +
                  number * sizeof(ExchangeSlice);
      auto load = [&](size_t offset) {
        return b.wrap(b.loadInvariant(b.getI32Type(), entry + offset)).wide();
      };
      Int part = load(offsetof(ExchangeSlice, part));
      body({member, load(offsetof(ExchangeSlice, index)), part, getPart(part)});
    });
  }

  Int loadPartField(const Slice &slice, size_t offset) {
    return loadField(slice.part, offset);
  }

  /// A member's rows for itself go straight into its result.
  void send() {
    forEachSlice([&](const Slice &slice) {
      Int receiver = slice.member;
      Int isShared =
          loadPartField(slice, offsetof(ExchangePart, isShared)).differs(0);
      Int before = sumBelow((!isShared).select(receiver, 0), [&](Int earlier) {
        return getRows(slice.part, index, earlier);
      });
      Place from =
          locate(slice.partNumber, slice.part, offsetof(ExchangePart, inputRun),
                 receiver, toBytes(slice.part, before));
      Int offset = findInResult(slice.part, index, receiver);
      Place own = locateInResult(slice, index, offset);
      Int remote;
      if (channel) {
        // All members have their scratch arenas as far from their data areas.
        Int direct = own.start - headers;
        Int staged =
            loadPartField(slice, offsetof(ExchangePart, staging)) + offset;
        Int isDirect =
            loadPartField(slice, offsetof(ExchangePart, isDirect)).differs(0);
        remote = getData(receiver) + isDirect.select(direct, staged);
      } else {
        remote = findInMessage(slice, offsetof(ExchangeParameters, outbox),
                               index, receiver);
      }
      Int isOwn = receiver.equals(index);
      move({isOwn.select(own.start, remote), isOwn.select(own.run, 0)}, from,
           toBytes(slice.part, getRows(slice.part, index, receiver)),
           slice.number, loadPartField(slice, offsetof(ExchangePart, slices)));
    });
  }

  void receive(Int isBad) {
    forEachSlice([&](const Slice &slice) {
      Int sender = slice.member;
      Int slices = loadPartField(slice, offsetof(ExchangePart, slices));
      Int isToMove = (!isBad) & sender.differs(index);
      if (channel)
        isToMove =
            isToMove &
            loadPartField(slice, offsetof(ExchangePart, isDirect)).equals(0);
      b.emitIf(isToMove, [&] {
        Int offset = findInResult(slice.part, sender, index);
        Int from =
            channel ? headers + offset +
                          loadPartField(slice, offsetof(ExchangePart, staging))
                    : findInMessage(slice, offsetof(ExchangeParameters, inbox),
                                    sender, index);
        Place to = locateInResult(slice, sender, offset);
        Int bytes = toBytes(slice.part, getRows(slice.part, sender, index));
        move(to, Place{from, b.i64(0)}, bytes, slice.number, slices);
      });
      if (!spec.hasHeaders)
        return;
      Int used = findInResult(slice.part,
                              (!isBad).select(b.i32(spec.members), 0), index);
      Int all = toBytes(slice.part,
                        loadPartField(slice, offsetof(ExchangePart, capacity)));
      move({getOperand(partCount + slice.partNumber) + used, b.i64(0)},
           std::nullopt, all - used,
           slice.number * spec.members + sender.wide(), slices * spec.members);
    });
  }

  /// Goes through a place in equal steps, and divides only before the first.
  class Cursor {
  public:
    Cursor(KernelBuilder &b, Place place, Int first, int64_t step,
           int64_t members)
        : b(b), run(place.run.equals(0).select(b.i64(-1), place.run)),
          gap(place.run * (members - 1)), carry(b.i64(step) % run),
          stride(b.i64(step) / run * gap + step),
          address(b, place.start + first + first / run * gap),
          within(b, first % run) {}

    Ptr take() {
      Int current = address.get(), next = within.get() + carry,
          wraps = !(next < run);
      within.set(wraps.select(next - run, next));
      address.set(current + stride + wraps.select(gap, 0));
      return b.toGlobal(current);
    }

  private:
    KernelBuilder &b;
    Int run, gap, carry, stride;
    Variable address, within;
  };

  Cursor createCursor(Place place, Int first, int64_t step) {
    return {b,
            {place.start, spec.hasRuns ? place.run : b.i64(0)},
            first,
            step,
            spec.members};
  }

  /// A warp moves share `number` of the bytes, or without `from` clears it.
  void move(Place to, std::optional<Place> from, Int bytes, Int number,
            Int shares) {
    Int each =
        ((bytes + shares - 1) / shares).divideCeil(kAlignment) * kAlignment;
    Int begin = (number * each).min(bytes), end = (begin + each).min(bytes);
    auto moveBy = [&](int64_t width) {
      // Enough loads in flight to cover the link's latency.
      int64_t atOnce = from ? 4 : 1, step = kWarpSize * width;
      Type type = b.getTransferType(width);
      Int first = begin + b.lane().wide() * width;
      Cursor source = createCursor(from.value_or(to), first, step),
             target = createCursor(to, first, step);
      b.emitFor(first, end, b.i64(atOnce * step), [&](Int offset) {
        auto pieces = llvm::map_to_vector(llvm::seq(atOnce), [&](int64_t i) {
          Int at = offset + i * step;
          return from ? b.loadOrZero(type, source.take(), at < end)
                      : Value(LLVM::ZeroOp::create(b, type));
        });
        for (int64_t i : llvm::seq(atOnce)) {
          Int at = offset + i * step;
          Ptr address = target.take();
          b.emitIf(at < end, [&] { b.store(pieces[i], address); });
        }
      });
    };
    Int bits = to.start | to.run | bytes;
    if (from)
      bits = bits | from->start | from->run;
    b.emitIf((bits % kAlignment).equals(0), [&] { moveBy(kAlignment); },
             [&] {
               b.emitIf((bits % 4).equals(0), [&] { moveBy(4); },
                        [&] { moveBy(1); });
             });
  }

  const ExchangeSpec &spec;
  Int index, headers, tableCount, partCount;
  std::optional<Channel> channel;
};
} // namespace

NamedAttrList kernel::generateKernels(sched::ExchangeOp op, KernelCache cache) {
  constexpr int64_t kMostCountsInWarp = 256;
  int64_t members = op->getParentOfType<sched::ScheduleOp>().getMembers();
  ValueRange buffers = op.getBuffers();
  bool isVote = buffers.empty();
  ExchangeSpec spec{
      members, static_cast<int64_t>(abi::countInlineOperands(buffers.size())),
      isVote};
  for (const Transfer &table :
       getTransfers(op.getTables(), buffers.take_front(buffers.size() / 2),
                    buffers.take_back(buffers.size() / 2))) {
    auto shapeOf = [](Value buffer) {
      return cast<ShapedType>(buffer.getType());
    };
    if (table.counts) {
      spec.hasHeaders = true;
      spec.hasManyCounts |=
          countElements(shapeOf(table.counts).getShape().drop_front()) >
          kMostCountsInWarp;
    } else {
      spec.hasRuns |=
          !hasContiguousParts(shapeOf(table.input), table.how.getSplitDim()) ||
          !hasContiguousParts(shapeOf(table.result), table.how.getConcatDim());
    }
  }

  auto generate = [&](StringRef name, Stage stage) {
    return cache(llvm::formatv("tables_{0}_w{1}_p{2}{3}{4}{5}", name, members,
                               spec.inlineOperands,
                               spec.hasHeaders ? "_counted" : "",
                               spec.hasManyCounts ? "_bags" : "",
                               spec.hasRuns ? "_runs" : ""),
                 [&](const Destination &to) {
                   return ExchangeKernel(to, spec).generate(stage);
                 });
  };
  NamedAttrList kernels = generateSpillKernel(buffers.size(), cache);
  if (op.getChannel()) {
    kernels.set("main", generate("exchange", Stage::Peer));
    return kernels;
  }
  if (spec.hasHeaders)
    kernels.set("count", generate("count", Stage::Count));
  kernels.set("pack", generate("pack", Stage::Pack));
  if (!isVote)
    kernels.set("unpack", generate("unpack", Stage::Unpack));
  return kernels;
}
