//===- SwizzledTile.h - An operand in shared memory ------------*- C++ -*-===//

#ifndef COMMFUSE_LIB_TARGET_SM80_SWIZZLEDTILE_H
#define COMMFUSE_LIB_TARGET_SM80_SWIZZLEDTILE_H

#include "Target/KernelBuilder.h"

namespace mlir::commfuse::kernel {

/// A row-major block of 16-bit elements in shared memory. Its 16-byte chunks
/// are permuted within each row, so that both a copy along a row and ldmatrix
/// down eight rows touch every bank once.
class SwizzledTile {
public:
  static constexpr int64_t kChunkBytes = 16;
  static constexpr int64_t kChunkElements = 8;

  SwizzledTile(KernelBuilder &b, int64_t rows, int64_t columns)
      : b(b), rows(rows), chunksPerRow(columns / kChunkElements) {}

  int64_t getBytes() const { return rows * chunksPerRow * kChunkBytes; }

  /// The rows that this thread copies, and its first column in each.
  SmallVector<Int> getCopiedRows();
  Int getCopiedColumn() { return getCopiedChunk() * kChunkElements; }

  /// Starts to copy this thread's chunk of `row` from `source`, whose row in
  /// global memory has `length` elements. `column` is the chunk's place in that
  /// row. What lies past the end, or everything unless `isRowValid`, reads as
  /// 0.
  void copyChunk(Ptr tile, Int row, Ptr source, Int column, int64_t length,
                 Int isRowValid);

  /// Four 8x8 matrices, of which each lane names one row of one.
  SmallVector<Value> loadMatrices(Ptr tile, Int row, int64_t extraRows,
                                  Int chunk, bool transposed);

private:
  Int getCopiedChunk() { return b.thread() % chunksPerRow; }
  Ptr getChunk(Ptr tile, Int row, Int chunk);

  KernelBuilder &b;
  int64_t rows, chunksPerRow;
};

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_TARGET_SM80_SWIZZLEDTILE_H
