//===- GemmTraffic.h - Where a GEMM's rows come from and go -----*- C++ -*-===//
//
// All that sets a fused GEMM apart from a plain one, whatever its main loop.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_GEMMTRAFFIC_H
#define COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_GEMMTRAFFIC_H

#include "KernelBuilder.h"
#include "Kernels.h"

namespace mlir::commfuse::kernel {

/// The first row and column of a tile of the result.
struct TileOrigin {
  Int row, column;
};

/// The base class is the plain GEMM.
class GemmTraffic {
public:
  static std::unique_ptr<GemmTraffic> create(KernelBuilder &b,
                                             const GemmSpec &spec);
  GemmTraffic(KernelBuilder &b, const GemmSpec &spec) : b(b), spec(spec) {}
  virtual ~GemmTraffic() = default;

  /// Calls `body` for each of this block's tiles, in the order that hides the
  /// most communication.
  void forEachTile(function_ref<void(TileOrigin)> body);

  virtual Ptr getLhsRow(Int row);
  virtual Ptr getResultRow(TileOrigin tile, Int row);

  /// Runs `body` once the tile's rows of the lhs can be read, or not at all if
  /// a wait gives up.
  virtual void whenReadable(TileOrigin tile, function_ref<void()> body) {
    body();
  }
  /// Likewise for writing the tile's results. Always starts with a block
  /// barrier, and ends `body` with another.
  virtual void whenWritable(TileOrigin tile, function_ref<void()> body);

protected:
  /// The row of tiles to start at.
  virtual Int getFirstTileRow() { return b.i32(0); }
  /// After the block's last tile.
  virtual void finish() {}

  int64_t getLhsRowBytes() const;
  int64_t getResultRowBytes() const;

  KernelBuilder &b;
  const GemmSpec &spec;
};

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_GEMMTRAFFIC_H
