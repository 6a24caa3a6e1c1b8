//===- WarpExchanges.cpp - Values passed between the lanes of a warp ------===//

#include "sim/isa/Decoder.h"
#include "sim/isa/Reduction.h"

namespace commfuse::runtime::sim {

/// The member mask, which each of these instructions has as its last operand.
static Reg takeMembers(Decoder &decoder) {
  decoder.require(decoder.take("sync"));
  Reg members = decoder.source(kU32);
  decoder.gatherMembers(members);
  return members;
}

static Action decodeShuffle(Decoder &decoder) {
  enum { Up, Down, Butterfly, Indexed };
  unsigned mode = decoder.takeOne({"up", "down", "bfly", "idx"});
  Type type = decoder.takeType();
  std::pair<Reg, Reg> targets = decoder.resultPair();
  Reg value = decoder.source(type), distance = decoder.source(kU32),
      segments = decoder.source(kU32);
  takeMembers(decoder);
  return [=](Warp &warp, LaneMask lanes) {
    Lanes values = warp[value];
    forEachLane(lanes, [&](int lane) {
      int b = warp[distance][lane] & 31, clamp = warp[segments][lane] & 31,
          segment = warp[segments][lane] >> 8 & 31;
      int first = lane & segment, bound = first | (clamp & ~segment);
      int from = std::array{lane - b, lane + b, lane ^ b,
                            first | (b & ~segment)}[mode];
      bool inRange = mode == Up ? from >= bound : from <= bound;
      if (!inRange)
        from = lane;
      // A lane that takes no part supplies an undefined value.
      warp[targets.first][lane] =
          lanes & maskOf(from) ? values[from] : ~uint64_t{0};
      warp[targets.second][lane] = inRange;
    });
  };
}

static Action decodeVote(Decoder &decoder) {
  unsigned mode = decoder.takeOne({"all", "any", "uni", "ballot"});
  decoder.takeType();
  Reg target = decoder.result();
  Predicate vote = decoder.predicate(decoder.next());
  Reg members = takeMembers(decoder);
  return [=](Warp &warp, LaneMask lanes) {
    LaneMask votes = warp.evaluate(vote);
    forEachLane(lanes, [&](unsigned lane) {
      LaneMask group = warp[members][lane] & lanes, ayes = votes & group;
      warp[target][lane] = std::array<uint64_t, 4>{
          ayes == group, ayes != 0, ayes == group || !ayes, ayes}[mode];
    });
  };
}

static Action decodeReduce(Decoder &decoder) {
  Combiner combine = Combiner::take(decoder);
  Reg target = decoder.result(), value = decoder.source(combine.type);
  Reg members = takeMembers(decoder);
  return [=](Warp &warp, LaneMask lanes) {
    Lanes values = warp[value];
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t total = values[lane];
      forEachLane(
          warp[members][lane] & lanes & ~maskOf(lane),
          [&](unsigned other) { total = combine(total, values[other]); });
      warp[target][lane] = total;
    });
  };
}

static Action decodeElect(Decoder &decoder) {
  std::pair<Reg, Reg> targets = decoder.resultPair();
  Reg members = takeMembers(decoder);
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      // The manual promises only that the same members elect the same leader.
      LaneMask group = warp[members][lane] & lanes;
      unsigned leader = warp.world.options.seed % 2 ? std::bit_width(group) - 1
                                                    : firstLane(group);
      warp[targets.first][lane] = leader;
      warp[targets.second][lane] = leader == lane;
    });
  };
}

static Action decodeActiveMask(Decoder &decoder) {
  decoder.takeType();
  return [target = decoder.result()](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) { warp[target][lane] = lanes; });
  };
}

void addWarpExchanges(DecodeTable &table) {
  table["shfl"] = decodeShuffle;
  table["vote"] = decodeVote;
  table["redux"] = decodeReduce;
  table["elect"] = decodeElect;
  table["activemask"] = decodeActiveMask;
}

} // namespace commfuse::runtime::sim
