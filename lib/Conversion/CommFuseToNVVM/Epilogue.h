//===- Epilogue.h - From accumulators to global memory ----------*- C++ -*-===//

#ifndef COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_EPILOGUE_H
#define COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_EPILOGUE_H

#include "GemmTraffic.h"

namespace mlir::commfuse::kernel {

/// Tensor cores hold results in fragments of 16 x 8, four values to a lane:
/// columns 2 * (lane % 4) and the next, in row lane / 4 and then eight below.
constexpr int64_t kFragmentRows = 16, kFragmentColumns = 8, kFragmentValues = 4;

/// Adds the bias to one warp's row of fragments, rounds them and stores them
/// with their corner at `row` and `column`. They pass through the warp's part
/// of `staging`, so that stores are wide and fill whole sectors, which matters
/// most on a link.
void storeFragments(KernelBuilder &b, const GemmSpec &spec,
                    GemmTraffic &traffic, TileOrigin tile, Int row, Int column,
                    ValueRange values, Ptr staging);

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_EPILOGUE_H
