//===- BulkCopies.cpp - TMA copies, with or without a tensor map ----------===//

#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Launch.h"
#include "sim/machine/TensorMap.h"

#include <algorithm>
#include <cstring>

namespace commfuse::runtime::sim {
namespace {

constexpr unsigned kTileAlignment = 128;

using Coordinates = std::array<int64_t, TensorMap::kMaxRank>;

/// One thread's copy between shared and global memory, as it is issued.
class BulkCopy {
public:
  /// A multicast reads its source once, so only its first copy `counts`.
  BulkCopy(Warp &warp, unsigned lane, bool loads, bool counts)
      : warp(warp), lane(lane), loads(loads), counts(counts) {}

  void addLine(uint64_t shared, uint64_t global, uint32_t count) {
    if (count % kChunkBytes)
      warp.fault(lane, "a bulk copy must be a multiple of 16 bytes, not ",
                 count);
    bytes = count;
    if (count)
      addPiece(locateShared(shared, {count, kChunkBytes}), count,
               locateGlobal(global, count), count);
  }

  void addBox(uint64_t shared, uint64_t mapAddress, unsigned rank,
              const Coordinates &corner) {
    TensorMap map = readMap(mapAddress);
    if (map.rank != rank)
      warp.fault(lane, "the tensor map has ", int{map.rank},
                 " dimensions, not ", rank);
    if (corner[0] * map.elementBytes() % kChunkBytes)
      warp.fault(lane, "misaligned access: the box starts at element ",
                 corner[0], " of a row, which is not a multiple of 16 bytes");
    if (!loads && std::ranges::min(corner) < 0)
      warp.fault(lane, "a tensor store cannot start at a negative coordinate");
    // What lies outside the tensor counts towards the mbarrier too.
    bytes = std::min<uint64_t>(map.boxBytes(), UINT32_MAX);
    locateShared(shared, {bytes, kTileAlignment});
    for (unsigned row = 0; row < bytes / map.rowBytes(); ++row)
      addRow(map, shared + row * map.rowBytes(), findRow(map, corner, row),
             corner[0] * map.elementBytes());
  }

  void completeOn(uint64_t mbarrier) {
    Place place = locateMBarrier(warp, lane, mbarrier, Space::Shared);
    if (!transfers.empty() && transfers[0].target.place.region != place.region)
      warp.fault(lane,
                 "the mbarrier must be in the block that receives the data");
    useMBarrier(warp, lane, place, Effect::Update)
        .addCopy(warp, std::move(transfers), bytes);
  }

  void joinBulkGroup() {
    for (const Transfer &transfer : transfers)
      warp.threads[lane].bulkCopies.add(transfer);
  }

private:
  Effect globalEffect() const { return loads ? Effect::Read : Effect::Write; }

  Place locateShared(uint64_t address, Extent extent) const {
    return locate(warp, lane, address, extent, Space::Shared, Effect::Write);
  }

  Place locateGlobal(uint64_t address, unsigned count) const {
    Place place = locate(warp, lane, address, {count, kChunkBytes},
                         Space::Global, globalEffect());
    if (counts)
      warp.block.launch.counters.countTransfer(place, count, globalEffect());
    return place;
  }

  TensorMap readMap(uint64_t address) const {
    Place place = locate(warp, lane, address,
                         {sizeof(cu::TensorMap), TensorMap::kAlignment},
                         Space::Generic, Effect::Read);
    TensorMap map;
    std::memcpy(&map, place.data, sizeof(map));
    Space space = spaceOf(address);
    if (map.signature != TensorMap::kSignature ||
        (space != Space::Param && space != Space::Global))
      warp.fault(lane, "the address is not that of a tensor map in a kernel "
                       "parameter or in global memory");
    if (space == Space::Global &&
        !warp.block.acquiredTensorMaps.contains(address))
      warp.fault(lane, "missing fence.proxy.tensormap before this block uses "
                       "a tensor map in global memory");
    synchronize(warp, place, sizeof(map), warp.accessBy(maskOf(lane)), {});
    return map;
  }

  /// The address of the tensor's row that holds row `row` of the box, if any.
  static std::optional<uint64_t>
  findRow(const TensorMap &map, const Coordinates &corner, unsigned row) {
    uint64_t address = map.address;
    for (unsigned axis = 1; axis < map.rank; row /= map.box[axis++]) {
      uint64_t position = corner[axis] + row % map.box[axis];
      if (position >= map.dims[axis])
        return std::nullopt;
      address += position * map.strides[axis];
    }
    return address;
  }

  /// `start` is in bytes from `global`, and may lie outside the row.
  void addRow(const TensorMap &map, uint64_t shared,
              std::optional<uint64_t> global, int64_t start) {
    int64_t length = global ? map.dims[0] * map.elementBytes() : 0;
    int64_t first = std::max<int64_t>(start, 0),
            end = std::min(start + map.rowBytes(), length);
    Place inside =
        first < end ? locateGlobal(*global + first, end - first) : Place();
    for (unsigned offset = 0; offset < map.rowBytes(); offset += kChunkBytes) {
      int64_t at = start + offset;
      unsigned valid =
          at < first ? 0 : std::clamp<int64_t>(end - at, 0, kChunkBytes);
      Place chunk = locateShared(swizzle(shared + offset, map.swizzleSpan),
                                 {kChunkBytes});
      if (loads || valid)
        addPiece(chunk, loads ? kChunkBytes : valid,
                 valid ? inside + (at - first) : Place(), valid);
    }
  }

  void addPiece(const Place &shared, unsigned sharedBytes, const Place &global,
                unsigned globalBytes) {
    InFlightAccess far =
        beginAsync(warp, lane, global, globalBytes, globalEffect());
    InFlightAccess near = beginAsync(warp, lane, shared, sharedBytes,
                                     loads ? Effect::Write : Effect::Read);
    transfers.push_back(loads ? Transfer{far, near} : Transfer{near, far});
  }

  Warp &warp;
  unsigned lane;
  bool loads, counts;
  std::vector<Transfer> transfers;
  uint32_t bytes = 0;
};

} // namespace

/// Those of an operand of the form `[map, {x, y}]`.
static std::vector<Reg> takeCoordinates(Decoder &decoder,
                                        const Operand &operand, unsigned rank) {
  decoder.require(operand.elements.size() == 2 &&
                  operand.elements[1].elements.size() == rank);
  std::vector<Reg> coordinates;
  for (const Operand &element : operand.elements[1].elements)
    coordinates.push_back(decoder.source(element, kS32));
  return coordinates;
}

Action decodeBulkCopy(Decoder &decoder) {
  unsigned rank = 0;
  if (decoder.take("tensor")) {
    rank = 1 + decoder.takeOne({"1d", "2d", "3d", "4d", "5d"});
    decoder.take("tile");
  }
  bool loads = decoder.takeOne({"bulk_group", "mbarrier::complete_tx::bytes"});
  decoder.require(
      decoder.takeSpace() == (loads ? Space::Shared : Space::Global) &&
      decoder.takeSpace() == (loads ? Space::Global : Space::Shared));
  const Operand &to = decoder.next(), &from = decoder.next();
  Address shared = decoder.address(loads ? to : from, Space::Shared);
  Address global = decoder.address(loads ? from : to, Space::Generic);
  std::vector<Reg> extent =
      rank ? takeCoordinates(decoder, loads ? from : to, rank)
           : decoder.sources(kU32, 1);
  Address signal = loads ? decoder.address(Space::Shared) : Address();
  std::optional<Reg> receivers;
  if (loads && decoder.take("multicast::cluster"))
    receivers = decoder.source(kU32);
  if (decoder.take("L2::cache_hint"))
    decoder.source(kU64);

  auto issue = [=](Warp &warp, unsigned lane, uint64_t tile, uint64_t mbarrier,
                   bool counts) {
    BulkCopy copy(warp, lane, loads, counts);
    Coordinates corner = {};
    for (unsigned axis = 0; axis < rank; ++axis)
      corner[axis] = int32_t(warp[extent[axis]][lane]);
    if (rank)
      copy.addBox(tile, global.in(warp, lane), rank, corner);
    else
      copy.addLine(tile, global.in(warp, lane), warp[extent[0]][lane]);
    if (loads)
      copy.completeOn(mbarrier);
    else
      copy.joinBulkGroup();
  };
  return [=](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      uint64_t tile = shared.in(warp, lane), mbarrier = signal.in(warp, lane);
      if (!receivers)
        return issue(warp, lane, tile, mbarrier, /*counts=*/true);
      uint16_t blocks = warp[*receivers][lane];
      forEachLane(blocks, [&](unsigned block) {
        issue(warp, lane, mapToRank(tile, block), mapToRank(mbarrier, block),
              block == firstLane(blocks));
      });
    });
    warp.noteEffect();
  };
}

} // namespace commfuse::runtime::sim
