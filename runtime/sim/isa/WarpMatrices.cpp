//===- WarpMatrices.cpp - The mma, ldmatrix and stmatrix instructions -----===//

#include "sim/isa/Fragments.h"
#include "sim/isa/ThreadMemory.h"
#include "sim/machine/Launch.h"

#include <cstring>

namespace commfuse::runtime::sim {

constexpr unsigned kRowBytes = kTile * sizeof(uint16_t);

static Action decodeMma(Decoder &decoder) {
  decoder.takeAligned();
  unsigned tilesAlongK = 1 + decoder.takeOne({"m16n8k8", "m16n8k16"});
  decoder.require(decoder.take("row") && decoder.take("col") &&
                  decoder.takeType() == kF32);
  Type type = decoder.takeType();
  decoder.require((type == kF16 || type == kBF16) &&
                  decoder.takeType() == type && decoder.takeType() == kF32);
  std::vector<Reg> result = decoder.results(4);
  std::vector<Reg> a = decoder.sources(kU32, 2 * tilesAlongK),
                   b = decoder.sources(kU32, tilesAlongK);
  std::vector<Reg> addend = decoder.sources(kF32, 4);
  return [=](Warp &warp, LaneMask lanes) {
    warp.requireAllLanes(lanes);
    float right[kMmaK][kTile] = {};
    for (unsigned tile = 0; tile < tilesAlongK; ++tile)
      for (unsigned lane = 0; lane < kWarpSize; ++lane)
        for (unsigned half = 0; half < 2; ++half)
          right[tile * kTile + columnOf(lane) + half][rowOf(lane)] =
              decodeHalf(warp[b[tile]][lane] >> 16 * half, type);
    multiplyTile(warp, result, addend, readLeftFragment(warp, a, type),
                 right[0], kTile);
  };
}

namespace {
/// Lanes 8i to 8i+7 supply the addresses of the rows of tile i.
struct TileTransfer {
  using Tile = std::array<std::array<uint16_t, kTile>, kTile>;

  explicit TileTransfer(Decoder &decoder)
      : tiles(1 << decoder.takeOne({"x1", "x2", "x4"})),
        transposed(decoder.take("trans")), space(decoder.takeSpace()) {
    decoder.takeAligned();
    decoder.require(decoder.take("m8n8") && decoder.take("b16") &&
                    (space == Space::Shared || space == Space::Generic));
  }

  Places locateRows(Warp &warp, LaneMask lanes, const Address &address,
                    Effect effect) const {
    warp.requireAllLanes(lanes);
    LaneMask suppliers = kAllLanes >> (kWarpSize - tiles * kTile);
    Places rows = locateAll(warp, suppliers, address, kRowBytes, effect);
    warp.countRequest(rows, suppliers, kRowBytes, effect);
    return rows;
  }

  uint16_t &elementOf(Tile &tile, unsigned lane, unsigned half) const {
    unsigned row = rowOf(lane), column = columnOf(lane) + half;
    return transposed ? tile[column][row] : tile[row][column];
  }

  static void track(Warp &warp, unsigned lane, const Place &row, Effect effect,
                    bool redundant = false) {
    if (!row.region || !row.region->isShared())
      warp.fault(lane, "the address is not in shared memory");
    Access access = warp.accessBy(maskOf(lane), effect);
    access.performer = Performer::Warp;
    access.redundant = redundant;
    synchronize(warp, row, kRowBytes, access, {});
  }

  unsigned tiles;
  bool transposed;
  Space space;
};
} // namespace

static Action decodeLoadMatrix(Decoder &decoder) {
  TileTransfer form(decoder);
  std::vector<Reg> targets = decoder.results(form.tiles);
  Address address = decoder.address(form.space);
  return [=](Warp &warp, LaneMask lanes) {
    Places rows = form.locateRows(warp, lanes, address, Effect::Read);
    for (unsigned i = 0; i < form.tiles; ++i) {
      TileTransfer::Tile tile;
      for (unsigned row = 0, lane = i * kTile; row < kTile; ++row, ++lane) {
        form.track(warp, lane, rows[lane], Effect::Read);
        std::memcpy(tile[row].data(), rows[lane].data, kRowBytes);
      }
      for (unsigned lane = 0; lane < kWarpSize; ++lane)
        warp[targets[i]][lane] = form.elementOf(tile, lane, 0) |
                                 uint64_t{form.elementOf(tile, lane, 1)} << 16;
    }
  };
}

static Action decodeStoreMatrix(Decoder &decoder) {
  TileTransfer form(decoder);
  Address address = decoder.address(form.space);
  std::vector<Reg> values = decoder.sources(kU32, form.tiles);
  return [=](Warp &warp, LaneMask lanes) {
    Places rows = form.locateRows(warp, lanes, address, Effect::Write);
    for (unsigned i = 0; i < form.tiles; ++i) {
      TileTransfer::Tile tile;
      for (unsigned lane = 0; lane < kWarpSize; ++lane)
        for (unsigned half = 0; half < 2; ++half)
          form.elementOf(tile, lane, half) = warp[values[i]][lane] >> 16 * half;
      for (unsigned row = 0, lane = i * kTile; row < kTile; ++row, ++lane)
        form.track(warp, lane, rows[lane], Effect::Write,
                   !overwrite(warp, rows[lane], tile[row].data(), kRowBytes));
    }
  };
}

void addWarpMatrices(DecodeTable &table) {
  table["mma"] = decodeMma;
  table["ldmatrix"] = decodeLoadMatrix;
  table["stmatrix"] = decodeStoreMatrix;
}

} // namespace commfuse::runtime::sim
