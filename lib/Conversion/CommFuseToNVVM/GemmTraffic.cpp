//===- GemmTraffic.cpp - Where a GEMM's rows come from and go -------------===//

#include "GemmTraffic.h"
#include "Channel.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::GemmParameters;

int64_t GemmTraffic::getLhsRowBytes() const {
  return spec.product.getK() * getElementBytes(spec.product.getInputType());
}

int64_t GemmTraffic::getResultRowBytes() const {
  return spec.product.getN() * getElementBytes(spec.product.getResultType());
}

Ptr GemmTraffic::getLhsRow(Int row) {
  return b.pointerParameter(offsetof(GemmParameters, lhs)) +
         row.wide() * getLhsRowBytes();
}

Ptr GemmTraffic::getResultRow(TileOrigin, Int row) {
  return b.pointerParameter(offsetof(GemmParameters, result)) +
         row.wide() * getResultRowBytes();
}

void GemmTraffic::whenWritable(TileOrigin, function_ref<void()> body) {
  b.syncBlock();
  body();
  b.syncBlock();
}

void GemmTraffic::forEachTile(function_ref<void(TileOrigin)> body) {
  // Tiles run down a band of rows before they move right, so that the blocks
  // of one wave share their loads in L2. A band stays within a member's rows.
  constexpr int64_t kTallestBand = 8;
  int64_t tilesM = spec.getTilesM(), tilesN = spec.getTilesN();
  int64_t band = std::clamp<int64_t>(spec.getRowsPerMember() / spec.tile.getM(),
                                     1, kTallestBand);
  Int firstTileRow = getFirstTileRow();

  b.emitFor(b.block(), b.i32(tilesM * tilesN), b.numBlocks(), [&](Int tile) {
    Int bandTop = tile / (band * tilesN) * band;
    Int height =
        tilesM % band ? (b.i32(tilesM) - bandTop).min(band) : b.i32(band);
    Int inBand = tile % (band * tilesN);
    Int tileRow = (firstTileRow + bandTop + inBand % height) % tilesM;
    body({tileRow * spec.tile.getM(), inBand / height * spec.tile.getN()});
  });
  finish();
}

namespace {
/// A tile may span several members' rows, so that few rows still fill it.
class ChannelTraffic : public GemmTraffic {
public:
  ChannelTraffic(KernelBuilder &b, const GemmSpec &spec)
      : GemmTraffic(b, spec),
        channel(b, b.pointerParameter(offsetof(GemmParameters, view)),
                b.parameter(offsetof(GemmParameters, op)), spec.members),
        rows(spec.getRowsPerMember()) {}

protected:
  Int getFirstMember(TileOrigin tile) { return tile.row / rows; }
  Int getLastMember(TileOrigin tile) {
    return (tile.row + (spec.tile.getM() - 1)).min(spec.product.getM() - 1) /
           rows;
  }

  Channel channel;
  int64_t rows;
};

class GatherTraffic : public ChannelTraffic {
public:
  using ChannelTraffic::ChannelTraffic;

  Ptr getLhsRow(Int row) override {
    Int rowInShard = row - channel.getIndex() * rows;
    Ptr gathered =
        channel.getData(channel.getIndex()) + row.wide() * getLhsRowBytes();
    Ptr own = GemmTraffic::getLhsRow(rowInShard);
    return b.select(rowInShard < rows, own, gathered);
  }

  void whenReadable(TileOrigin tile, function_ref<void()> body) override {
    Int first = getFirstMember(tile), last = getLastMember(tile);
    b.emitIf(!b.syncBlockAny(channel.awaitArrivals(first, last)), body);
  }

private:
  /// The first that needs nothing of the previous member, who sends last.
  Int getFirstTileRow() override {
    return (channel.getIndex() * rows + (spec.tile.getM() - 1)) /
           spec.tile.getM();
  }

  void finish() override {
    b.emitIf(b.parameter(offsetof(GemmParameters, release)).differs(0),
             [&] { channel.finishEpoch(); });
  }
};

class ScatterTraffic : public ChannelTraffic {
public:
  using ChannelTraffic::ChannelTraffic;

  Ptr getResultRow(TileOrigin tile, Int row) override {
    Int owner = rows % spec.tile.getM() ? row / rows : getFirstMember(tile);
    Int rowInArea = channel.getIndex() * rows + (row - owner * rows);
    return channel.getData(owner) + rowInArea.wide() * getResultRowBytes();
  }

  void whenWritable(TileOrigin tile, function_ref<void()> body) override {
    Int first = getFirstMember(tile), last = getLastMember(tile);
    b.emitIf(!b.syncBlockAny(channel.awaitReleases(first, last)), [&] {
      body();
      b.syncBlock();
      channel.forEachPeer(first, last, [&](Int owner) {
        channel.noteTileSent(owner, countTiles(owner));
      });
    });
  }

private:
  Int countTiles(Int owner) {
    Int top = owner * rows / spec.tile.getM();
    Int bottom = (owner * rows + (rows - 1)) / spec.tile.getM();
    return (bottom - top + 1) * spec.getTilesN();
  }

  /// The next member's, so that each link has one sender at a time and the
  /// rows that need no link come last.
  Int getFirstTileRow() override {
    return (channel.getIndex() + 1) * rows / spec.tile.getM();
  }
};
} // namespace

std::unique_ptr<GemmTraffic> GemmTraffic::create(KernelBuilder &b,
                                                 const GemmSpec &spec) {
  if (spec.kind == LaunchKind::AllGatherGemm)
    return std::make_unique<GatherTraffic>(b, spec);
  if (spec.kind == LaunchKind::GemmReduceScatter)
    return std::make_unique<ScatterTraffic>(b, spec);
  return std::make_unique<GemmTraffic>(b, spec);
}
