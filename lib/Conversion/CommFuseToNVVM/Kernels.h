//===- Kernels.h - The generated kernels ------------------------*- C++ -*-===//
//
// ProgramAbi.h says what each takes and does.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_KERNELS_H
#define COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_KERNELS_H

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace mlir::commfuse::kernel {

/// Where a kernel goes. Its name is made of all that it depends on.
struct Destination {
  gpu::GPUModuleOp module;
  Location loc;
  StringAttr name;
};

struct GemmSpec {
  /// Gemm, AllGatherGemm or GemmReduceScatter.
  LaunchKind kind;
  ProductAttr product;
  TileAttr tile;
  int64_t members;

  int64_t getTilesM() const {
    return llvm::divideCeil(product.getM(), tile.getM());
  }
  int64_t getTilesN() const {
    return llvm::divideCeil(product.getN(), tile.getN());
  }
  int64_t getTilesK() const {
    return llvm::divideCeil(product.getK(), tile.getK());
  }
  int64_t getRowsPerMember() const { return product.getM() / members; }
};

struct CollectSpec {
  RankedTensorType chunk;
  /// None to join the chunks.
  std::optional<Reduction> reduction;
  int64_t members;
};

KernelAttr generateGemm(const Destination &to, const GemmSpec &spec);
KernelAttr generateAcquire(const Destination &to, int64_t members);
KernelAttr generateCollect(const Destination &to, const CollectSpec &spec);

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_COMMFUSETONVVM_KERNELS_H
