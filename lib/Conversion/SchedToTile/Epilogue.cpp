//===- Epilogue.cpp - From accumulators to global memory ------------------===//

#include "Epilogue.h"
#include "Reduce.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::GemmOperands;

/// An epilogue with operands is applied on the way out, where a thread reads
/// neighbouring elements of them, and holds no accumulators.
static Type getStagedType(ProductAttr product) {
  return product.getEpilogueOperands() ? product.getResultType()
                                       : product.getOutputType();
}

Staging::Staging(KernelBuilder &b, const Tile &tile, int64_t columns)
    : b(b), tile(tile), columns(columns),
      bytes(getElementBytes(getStagedType(tile.product))) {}

static TypeRange getOperandTypes(KernelBuilder &b, ProductAttr product) {
  if (!product.getEpilogue())
    return {};
  auto epilogue =
      b.getModule().lookupSymbol<tile::EpilogueOp>(product.getEpilogue());
  return ValueRange(epilogue.getBody()->getArguments().drop_front());
}

/// On a vector of results from place `index` on. The epilogue's operands are
/// the parameters from `parameters` on.
static Value applyEpilogue(KernelBuilder &b, ProductAttr product, Value results,
                           size_t parameters, Int index) {
  int64_t count = cast<VectorType>(results.getType()).getNumElements();
  SmallVector<Value> vectors = {results}, finished;
  for (auto [place, type] : llvm::enumerate(getOperandTypes(b, product))) {
    Ptr start = b.pointerParameter(parameters + place * sizeof(uint64_t));
    vectors.push_back(b.load(VectorType::get(count, type),
                             start + index * getElementBytes(type)));
  }
  for (int64_t lane : llvm::seq(count)) {
    auto elements = llvm::map_to_vector(vectors, [&](Value vector) -> Value {
      return LLVM::ExtractElementOp::create(b, vector, Value(b.i32(lane)));
    });
    finished.push_back(tile::ApplyOp::create(b, product.getStoredType(),
                                             product.getEpilogue(), elements));
  }
  return b.createVector(finished);
}

/// How many neighbours in a row one access takes, of each tensor that is
/// involved.
static int64_t countNeighbours(KernelBuilder &b, ProductAttr product,
                               Type from) {
  int64_t widest =
      std::max(getElementBytes(from), getElementBytes(product.getOutputType()));
  for (Type type : getOperandTypes(b, product))
    widest = std::max(widest, getElementBytes(type));
  return getWidestAccess(product.getN() * widest) / widest;
}

KernelAttr kernel::generateEpilogue(const Destination &to, ProductAttr product,
                                    int64_t maxBatch) {
  constexpr int64_t kThreads = 256, kMostBlocks = 4096;
  constexpr size_t kWord = sizeof(uint64_t), kFrom = kWord, kTo = 2 * kWord,
                   kOperands = 3 * kWord;
  KernelBuilder b(
      to.module, to.loc, to.name,
      kOperands + (product.getPaired() + product.getEpilogueOperands()) * kWord,
      kThreads);
  Type type = product.getResultType();
  int64_t count = countNeighbours(b, product, type),
          pieces = product.getM() * product.getN() / count;
  b.forEachInGrid(b.batch(0, maxBatch) * (pieces / maxBatch), [&](Int piece) {
    Int index = piece * count;
    Value results =
        b.load(VectorType::get(count, type),
               b.pointerParameter(kFrom) + index * getElementBytes(type));
    results = applyEpilogue(b, product, results, kOperands, index);
    b.store(results, b.pointerParameter(kTo) +
                         index * getElementBytes(product.getStoredType()));
  });
  return KernelAttr::get(
      to.name,
      std::min<int64_t>(llvm::divideCeil(pieces, kThreads), kMostBlocks),
      kThreads);
}

/// Of two neighbouring columns, in f32.
Value Staging::loadBias(Int column) {
  int64_t n = tile.product.getN();
  Type element = tile.product.getResultType();
  auto locate = [&](Int wanted, int64_t last) {
    return tile.getOperand(b, offsetof(GemmOperands, bias)) +
           (tile.hasWholeColumns ? wanted : wanted.min(last)).wide() *
               getElementBytes(element);
  };
  if (n % 2 == 0)
    return widen(
        b, b.loadInvariant(VectorType::get(2, element), locate(column, n - 2)));
  Value first = b.loadInvariant(element, locate(column, n - 1));
  Value second = b.loadInvariant(element, locate(column + 1, n - 1));
  return widen(b, b.createVector({first, second}));
}

/// Two neighbours of one row, as the result holds them. `bias` may be null.
Value Staging::finishPair(ValueRange accumulators, ValueRange partners,
                          Value bias) {
  ProductAttr product = tile.product;
  SmallVector<Value, 2> pair(accumulators);
  for (auto [offset, value] : llvm::enumerate(pair)) {
    if (bias)
      value = LLVM::FAddOp::create(
          b, value,
          LLVM::ExtractElementOp::create(b, bias, Value(b.i32(offset))));
    if (!product.getEpilogue() || product.getEpilogueOperands())
      continue;
    SmallVector<Value, 2> operands = {value};
    if (!partners.empty())
      operands.push_back(partners[offset]);
    for (Value &operand : operands)
      if (!product.getResultType().isF32())
        operand = LLVM::FPTruncOp::create(b, product.getResultType(), operand);
    value = tile::ApplyOp::create(b, product.getStoredType(),
                                  product.getEpilogue(), operands);
  }
  // One instruction rounds both.
  return narrow(b, b.createVector(pair),
                VectorType::get({2}, getStagedType(product)));
}

void Staging::put(Ptr area, Int column, ValueRange values) {
  Int laneColumn = b.lane() % 4 * 2;
  Ptr laneCorner = area + (b.lane() / 4 * getPitch() + laneColumn * bytes);
  int64_t secondHalf = tile.columns / kFragmentColumns * kFragmentValues;
  for (int64_t fragment : llvm::seq(columns / kFragmentColumns)) {
    int64_t left = fragment * kFragmentColumns;
    Value bias = tile.product.getBias()
                     ? loadBias((column + laneColumn).wide() + left)
                     : Value();
    for (int64_t half : {0, 1}) {
      int64_t first = fragment * kFragmentValues + 2 * half;
      Value pair = finishPair(values.slice(first, 2),
                              tile.product.getPaired()
                                  ? values.slice(secondHalf + first, 2)
                                  : ValueRange(),
                              bias);
      b.store(pair, laneCorner + (half * 8 * getPitch() + left * bytes));
    }
  }
}

void Staging::store(GemmTraffic &traffic, Ptr area, int64_t rows, Int row,
                    Int column, Int worker, int64_t workers, int64_t members) {
  ProductAttr product = tile.product;
  bool applies = product.getEpilogueOperands() != 0;
  // Loads that are in flight together hide each other's latency.
  int64_t piecesAtOnce = members > 4 ? 1 : applies || members ? 2 : 4;
  int64_t n = product.getN(),
          count = countNeighbours(b, product, getStagedType(product));
  int64_t piecesPerRow = columns / count;
  Int inside = b.i32(rows);
  if (!traffic.hasWholeRows())
    inside = (tile.rowLimit - row.min(tile.rowLimit)).min(rows);
  Int pieces = inside * piecesPerRow;

  b.emitFor(worker, pieces, b.i32(workers * piecesAtOnce), [&](Int first) {
    SmallVector<std::tuple<Value, Ptr, Int>> stores;
    for (int64_t step : llvm::seq(piecesAtOnce)) {
      Int wanted = first + step * workers;
      Int piece = wanted.min(pieces - 1);
      Int down = piece / piecesPerRow;
      Int across = piece % piecesPerRow * count;
      Value staged = b.load(
          applies || members ? VectorType::get(count, product.getResultType())
                             : b.getTransferType(count * bytes),
          area + (down * getPitch() + across * bytes));
      if (applies) {
        Int start = (row + down).wide() * n;
        staged = applyEpilogue(b, product, staged, tile.epilogueOperands,
                               start + (column + across).min(n - count).wide());
      }
      if (members)
        staged =
            traffic.addPeers(tile, staged, row + down,
                             (column + across).min(n - count).wide() * bytes);
      Ptr to =
          traffic.getResultRow(tile, row + down) +
          (column + across).wide() * getElementBytes(product.getOutputType());
      stores.emplace_back(staged, to,
                          (wanted < pieces) & (column + across < n));
    }
    for (auto [staged, to, isInside] : stores)
      b.emitIf(isInside, [&] { b.store(staged, to); });
  });
}
