//===- Epilogue.cpp - From accumulators to global memory ------------------===//

#include "Epilogue.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::GemmParameters;

/// Two neighbours of one row, as the result holds them.
static Value finishPair(KernelBuilder &b, ProductAttr product, ValueRange sums,
                        Int column) {
  Type result = product.getResultType();
  SmallVector<Value, 2> pair(sums);
  for (auto [offset, sum] : llvm::enumerate(pair)) {
    if (!product.getBias())
      break;
    Int inside = (column + offset).min(product.getN() - 1);
    Ptr address = b.pointerParameter(offsetof(GemmParameters, bias)) +
                  inside.wide() * getElementBytes(result);
    Value bias = b.loadInvariant(result, address);
    if (!result.isF32())
      bias = LLVM::FPExtOp::create(b, b.getF32Type(), bias);
    sum = LLVM::FAddOp::create(b, sum, bias);
  }
  Value vector = b.createVector(pair);
  if (result.isF32())
    return vector;
  return LLVM::FPTruncOp::create(b, VectorType::get({2}, result), vector);
}

void kernel::storeFragments(KernelBuilder &b, const GemmSpec &spec,
                            GemmTraffic &traffic, TileOrigin tile, Int row,
                            Int column, ValueRange values, Ptr staging) {
  ProductAttr product = spec.product;
  int64_t bytes = getElementBytes(product.getResultType());
  int64_t fragments = values.size() / kFragmentValues;
  int64_t columns = fragments * kFragmentColumns;
  // The padding moves each row of a fragment to other banks.
  int64_t pitch = (columns + kFragmentColumns) * bytes;
  Ptr slab = staging + b.warp() * (kFragmentRows * pitch);

  Int laneColumn = b.lane() % 4 * 2;
  Ptr laneCorner = slab + (b.lane() / 4 * pitch + laneColumn * bytes);
  for (int64_t fragment : llvm::seq(fragments)) {
    int64_t left = fragment * kFragmentColumns;
    for (int64_t half : {0, 1}) {
      ValueRange sums = values.slice(fragment * kFragmentValues + 2 * half, 2);
      Value pair = finishPair(b, product, sums, column + laneColumn + left);
      b.store(pair, laneCorner + (half * 8 * pitch + left * bytes));
    }
  }
  b.syncWarp();

  int64_t width = getWidestAccess(product.getN() * bytes);
  int64_t piecesPerRow = columns * bytes / width;
  Int pieces = b.i32(kFragmentRows * piecesPerRow);
  b.emitFor(b.i32(0), pieces, b.i32(kWarpSize), [&](Int firstPiece) {
    Int piece = firstPiece + b.lane();
    Int down = piece / piecesPerRow,
        across = piece % piecesPerRow * (width / bytes);
    Int isInside = b.i1(true);
    if (product.getM() % spec.tile.getM())
      isInside = row + down < product.getM();
    if (product.getN() % spec.tile.getN())
      isInside = isInside & (column + across < product.getN());
    b.emitIf(isInside, [&] {
      Value staged = b.load(b.getTransferType(width),
                            slab + (down * pitch + across * bytes));
      Ptr resultRow = traffic.getResultRow(tile, row + down);
      b.store(staged, resultRow + (column + across).wide() * bytes);
    });
  });
  b.syncWarp();
}
