//===- Epilogue.h - From accumulators to global memory ----------*- C++ -*-===//
//
// Results pass through shared memory, so that stores are wide and fill whole
// sectors, which matters most on a link.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_EPILOGUE_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_EPILOGUE_H

#include "GemmTraffic.h"

namespace mlir::commfuse::kernel {

/// Tensor cores hold results in fragments of 16 x 8, four values to a lane:
/// columns 2 * (lane % 4) and the next, in row lane / 4 and then eight below.
constexpr int64_t kFragmentRows = 16, kFragmentColumns = 8, kFragmentValues = 4;

/// Rows of `columns` results in shared memory.
class Staging {
public:
  Staging(KernelBuilder &b, const Tile &tile, int64_t columns);

  /// Adds the bias to one warp's row of fragments, and
  /// puts them at `area`. `column` is their place in the result. This or
  /// `store` applies the epilogue. A paired product has its second half a
  /// tile's columns further in `values`.
  void put(Ptr area, Int column, ValueRange values);

  /// Copies `rows` rows from `area` to `row` and `column` of the result. This
  /// thread is number `worker` of `workers`. With `members`, it adds their
  /// products.
  void store(GemmTraffic &traffic, Ptr area, int64_t rows, Int row, Int column,
             Int worker, int64_t workers, int64_t members = 0);

  /// An odd number of fragments moves each row of a fragment to other banks.
  int64_t getPitch() const { return (columns | kFragmentColumns) * bytes; }

private:
  Value loadBias(Int column);
  Value finishPair(ValueRange accumulators, ValueRange partners, Value bias);

  KernelBuilder &b;
  const Tile &tile;
  int64_t columns;
  /// Of one staged result.
  int64_t bytes;
};

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_EPILOGUE_H
