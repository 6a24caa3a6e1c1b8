//===- Epilogue.cpp - From accumulators to global memory ------------------===//

#include "Epilogue.h"
#include "Reduce.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::GemmOperands;

Staging::Staging(KernelBuilder &b, const Tile &tile, int64_t columns)
    : b(b), tile(tile), columns(columns),
      bytes(getElementBytes(tile.product.getOutputType())) {}

/// Two neighbours of one row, as the result holds them.
Value Staging::finishPair(ValueRange sums, Int column) {
  ProductAttr product = tile.product;
  Type result = product.getResultType();
  SmallVector<Value, 2> pair(sums);
  for (auto [offset, value] : llvm::enumerate(pair)) {
    if (product.getBias()) {
      Int inside = (column + offset).min(product.getN() - 1);
      Ptr address = tile.getOperand(b, offsetof(GemmOperands, bias)) +
                    inside.wide() * getElementBytes(result);
      Value bias = b.loadInvariant(result, address);
      if (!result.isF32())
        bias = LLVM::FPExtOp::create(b, b.getF32Type(), bias);
      value = LLVM::FAddOp::create(b, value, bias);
    }
    if (StringAttr epilogue = product.getEpilogue()) {
      if (!result.isF32())
        value = LLVM::FPTruncOp::create(b, result, value);
      value = LLVM::CallOp::create(b, product.getStoredType(), epilogue, value)
                  .getResult();
    }
  }
  // One instruction rounds both.
  return narrow(b, b.createVector(pair),
                VectorType::get({2}, product.getOutputType()));
}

void Staging::put(Ptr area, Int row, Int column, ValueRange values) {
  Int laneColumn = b.lane() % 4 * 2;
  Ptr laneCorner =
      area + ((row + b.lane() / 4) * getPitch() + laneColumn * bytes);
  for (int64_t fragment : llvm::seq(columns / kFragmentColumns)) {
    int64_t left = fragment * kFragmentColumns;
    for (int64_t half : {0, 1}) {
      ValueRange sums = values.slice(fragment * kFragmentValues + 2 * half, 2);
      Value pair = finishPair(sums, column + laneColumn + left);
      b.store(pair, laneCorner + (half * 8 * getPitch() + left * bytes));
    }
  }
}

void Staging::store(GemmTraffic &traffic, Ptr area, int64_t rows, Int row,
                    Int column, Int worker, int64_t workers) {
  // Loads that are in flight together hide each other's latency.
  constexpr int64_t kPiecesAtOnce = 4;
  int64_t n = tile.product.getN();
  int64_t width = getWidestAccess(n * bytes);
  int64_t piecesPerRow = columns * bytes / width;
  Int inside = b.i32(rows);
  if (!traffic.hasWholeRows())
    inside = (tile.rowLimit - row.min(tile.rowLimit)).min(rows);
  Int pieces = inside * piecesPerRow;

  b.emitFor(worker, pieces, b.i32(workers * kPiecesAtOnce), [&](Int first) {
    SmallVector<std::tuple<Value, Ptr, Int>> stores;
    for (int64_t turn : llvm::seq(kPiecesAtOnce)) {
      Int wanted = first + turn * workers;
      Int piece = wanted.min(pieces - 1);
      Int down = piece / piecesPerRow;
      Int across = piece % piecesPerRow * (width / bytes);
      Value staged = b.load(b.getTransferType(width),
                            area + (down * getPitch() + across * bytes));
      Ptr to = traffic.getResultRow(tile, row + down) +
               (column + across).wide() * bytes;
      stores.emplace_back(staged, to,
                          (wanted < pieces) & (column + across < n));
    }
    for (auto [staged, to, isInside] : stores)
      b.emitIf(isInside, [&] { b.store(staged, to); });
  });
}
