//===- SplitK.cpp - Adds the parts of a tile's K --------------------------===//

#include "SplitK.h"
#include "Conversion/SchedToTile/Epilogue.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;

Int kernel::addSplits(KernelBuilder &b, const GemmSpec &spec, const Tile &tile,
                      Int warp, SmallVector<Value> &accumulators) {
  auto type = VectorType::get(kFragmentValues, b.getF32Type());
  int64_t splits = spec.countSplits(),
          fragments = accumulators.size() / kFragmentValues,
          bytes = getSizeInBytes(type), pitch = b.numThreads() * bytes;
  auto locate = [&](Int split, int64_t fragment) {
    return b.pointerParameter(spec.findPartials()) +
           (tile.number * splits + split).wide() * (fragments * pitch) +
           b.thread() * bytes + fragment * pitch;
  };
  // A small M leaves most warps without a row.
  Int hasRows = tile.row + warp * kFragmentRows < tile.rowLimit;
  b.emitIf(hasRows, [&] {
    for (int64_t fragment : llvm::seq(fragments))
      b.store(b.createVector(
                  ArrayRef(accumulators)
                      .slice(fragment * kFragmentValues, kFragmentValues)),
              locate(tile.split, fragment));
  });

  b.syncTeam();
  // A rank's GEMMs run one at a time, and each leaves its counters at zero.
  int64_t tiles = spec.tile.countTiles(spec.fusion);
  Ptr counter = b.globalWords(("split_counters_" + Twine(tiles)).str(), tiles) +
                tile.number * sizeof(uint32_t);
  Int isLast = b.syncTeamAny(b.wrap(
      b.emitIfOrZero(b.thread().equals(0), b.getI1Type(), [&]() -> Value {
        return tile::CountDownOp::create(b, b.getI1Type(), Value(counter),
                                         Value(b.i32(splits)));
      })));

  // Always in one order, so that the bits do not depend on who is last.
  SmallVector<Value> zeros(fragments, LLVM::ZeroOp::create(b, type));
  KernelBuilder::Carried sums =
      b.emitFor(b.i32(0), (isLast & hasRows).select(b.i32(splits), 0), b.i32(1),
                zeros, [&](Int split, ValueRange before) {
                  KernelBuilder::Carried after;
                  for (auto [fragment, sum] : llvm::enumerate(before))
                    after.push_back(LLVM::FAddOp::create(
                        b, sum, b.load(type, locate(split, fragment))));
                  return after;
                });
  for (auto [index, value] : llvm::enumerate(accumulators))
    value =
        LLVM::ExtractElementOp::create(b, sums[index / kFragmentValues],
                                       Value(b.i32(index % kFragmentValues)));
  return isLast;
}
