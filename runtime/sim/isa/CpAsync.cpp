//===- CpAsync.cpp - Per-thread asynchronous copies to shared memory ------===//

#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Launch.h"

namespace commfuse::runtime::sim {

static Action decodeCopy(Decoder &decoder) {
  bool bypassesL1 = decoder.takeOne({"ca", "cg"});
  decoder.require(decoder.takeSpace() == Space::Shared &&
                  decoder.takeSpace() == Space::Global);
  bool hasPolicy = takeCacheHints(decoder);
  Address to = decoder.address(Space::Shared),
          from = decoder.address(Space::Global);
  uint64_t size = decoder.literal();
  decoder.require(size == 16 || (!bypassesL1 && (size == 4 || size == 8)));
  auto bytes = unsigned(size);

  // The fourth operand is a byte count, or a predicate that makes it zero.
  Reg limit = decoder.symbols.constant(bytes);
  bool limitIsPredicate = false;
  if (decoder.hasOperand(hasPolicy)) {
    limitIsPredicate = decoder.peek().kind == Operand::Name &&
                       decoder.symbols.find(decoder.peek().name).type == kPred;
    limit = decoder.source(kU32);
  }
  if (hasPolicy)
    decoder.source(kU64);

  return [=](Warp &warp, LaneMask lanes) {
    Places targets = locateAll(warp, lanes, to, bytes, Effect::Write), sources;
    forEachLane(lanes, [&](unsigned lane) {
      uint32_t copied = limitIsPredicate ? (~warp[limit][lane] & 1) * bytes
                                         : warp[limit][lane];
      if (copied > bytes)
        warp.fault(lane, "a source size of ", copied,
                   " exceeds the copy size of ", bytes);
      if (copied)
        sources[lane] = locate(warp, lane, from.in(warp, lane), {copied, bytes},
                               Space::Global, Effect::Read);
      Thread &thread = warp.threads[lane];
      Access write = warp.accessBy(maskOf(lane), Effect::Write);
      write.proxy = Proxy::CpAsync;
      thread.copies.add(
          {{warp.world, sources[lane], copied, warp.accessBy(maskOf(lane)),
            thread.order.known},
           {warp.world, targets[lane], bytes, write, thread.order.known}});
    });
    warp.noteEffect();
    warp.countRequest(sources, lanes, bytes, Effect::Read);
    warp.countRequest(targets, lanes, bytes, Effect::Write);
  };
}

static Action decodeCpAsync(Decoder &decoder) {
  decoder.require(decoder.take("async"));
  bool bulk = decoder.take("bulk");
  std::optional<unsigned> step =
      decoder.takeAny({"commit_group", "wait_group", "wait_all"});
  if (!step)
    return bulk ? decodeBulkCopy(decoder) : decodeCopy(decoder);
  bool commits = *step != 1, waits = *step != 0;
  bool readsOnly = bulk && decoder.take("read");
  uint64_t pending = commits ? 0 : decoder.literal();
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      CopyGroups &groups =
          bulk ? warp.threads[lane].bulkCopies : warp.threads[lane].copies;
      if (commits)
        groups.commit();
      if (readsOnly)
        groups.waitForReads(warp.world, pending);
      else if (waits)
        groups.wait(warp.world, pending);
    });
  };
}

void addAsyncCopies(DecodeTable &table) { table["cp"] = decodeCpAsync; }

} // namespace commfuse::runtime::sim
