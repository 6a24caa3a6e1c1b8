//===- SwizzledTile.cpp - An operand in shared memory ---------------------===//

#include "SwizzledTile.h"

using namespace mlir;
using namespace mlir::commfuse::kernel;
using mlir::commfuse::TileAttr;

SmallVector<Int> SwizzledTile::getCopiedRows() {
  Int first = b.thread() / chunksPerRow;
  SmallVector<Int> copied;
  for (int64_t row = 0; row < rows; row += b.numThreads() / chunksPerRow)
    copied.push_back(first + row);
  return copied;
}

Ptr SwizzledTile::getChunk(Ptr tile, Int row, Int chunk) {
  // The 32 banks span eight chunks: two short rows, or part of a long one.
  constexpr int64_t kChunksInBanks = 8;
  int64_t rowsInBanks = std::max<int64_t>(kChunksInBanks / chunksPerRow, 1);
  Int swizzle = row % kChunksInBanks / rowsInBanks;
  return tile + (row * chunksPerRow + (chunk ^ swizzle)) * kChunkBytes;
}

void SwizzledTile::copyChunk(Ptr tile, Int row, Ptr source, Int column,
                             int64_t length, Int isRowValid) {
  Ptr chunk = getChunk(tile, row, getCopiedChunk());
  int64_t width = getWidestAccess(length * TileAttr::kElementBytes);
  bool endsWithTile = length % (chunksPerRow * kChunkElements) == 0;
  auto isValid = [&](int64_t byte) {
    return endsWithTile
               ? isRowValid
               : isRowValid &
                     (column + byte / TileAttr::kElementBytes < length);
  };

  if (width == TileAttr::kElementBytes) {
    // Rows of odd length are too loosely aligned for cp.async.
    SmallVector<Value> elements;
    for (int64_t byte = 0; byte < kChunkBytes; byte += width)
      elements.push_back(
          b.loadOrZero(b.getI16Type(), source + byte, isValid(byte)));
    return b.store(b.createVector(elements), chunk);
  }
  // Only 16-byte copies can bypass L1.
  auto caching = width == kChunkBytes ? NVVM::LoadCacheModifierKind::CG
                                      : NVVM::LoadCacheModifierKind::CA;
  for (int64_t byte = 0; byte < kChunkBytes; byte += width) {
    Ptr to = chunk + byte, from = source + byte;
    NVVM::CpAsyncOp::create(b, to, from, width, caching,
                            isValid(byte).select(b.i32(width), 0));
  }
}

SmallVector<Value> SwizzledTile::loadMatrices(Ptr tile, Int row,
                                              int64_t extraRows, Int chunk,
                                              bool transposed) {
  assert(extraRows % 8 == 0 && "the permutation repeats every eight rows");
  Ptr address =
      getChunk(tile, row, chunk) + extraRows * chunksPerRow * kChunkBytes;
  MLIRContext *context = b.getContext();
  auto registers = LLVM::LLVMStructType::getLiteral(
      context, SmallVector<Type>(4, b.getI32Type()));
  return b.unpackStruct(NVVM::LdMatrixOp::create(
      b, registers, address, 4,
      transposed ? NVVM::MMALayout::col : NVVM::MMALayout::row,
      NVVM::LdStMatrixShapeAttr::get(context, 8, 8),
      NVVM::LdStMatrixEltType::B16));
}
