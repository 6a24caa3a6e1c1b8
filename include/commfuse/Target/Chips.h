//===- Chips.h - What each family of GPUs can run ---------------*- C++ -*-===//

#ifndef COMMFUSE_TARGET_CHIPS_H
#define COMMFUSE_TARGET_CHIPS_H

#include "commfuse/Dialect/CommFuse.h"

namespace mlir::gpu {
class GPUModuleOp;
} // namespace mlir::gpu

namespace mlir::commfuse {

/// A set of instructions that kernels are generated for.
struct Chip {
  /// As PTX's `.target` has it.
  StringLiteral name;
  /// LLVM's feature for the PTX version.
  StringLiteral features;
  /// Such as 90, for compute capability 9.0.
  int capability;
  /// Whether no later chip has these instructions.
  bool isExclusive;
  /// The tiles of its own GEMM kernel that are worth trying for an op, and a
  /// few that show every feature. Both are null if it has no such kernel.
  SmallVector<TileAttr> (*listTiles)(const Fusion &,
                                     int64_t multiprocessors) = nullptr;
  SmallVector<TileAttr> (*listSamples)(MLIRContext *) = nullptr;

  /// `arch` is that of a target profile, such as "sm_100".
  bool runsOn(StringRef arch) const;
};

extern const Chip kSm80, kSm90, kSm90a;
/// Each has all instructions of those before it.
inline constexpr const Chip *kChips[] = {&kSm80, &kSm90, &kSm90a};

/// The first that has the instructions of the tile's kernel.
inline const Chip &getChip(TileAttr tile) {
  return tile.getWgmma() ? kSm90a : kSm80;
}

/// From the module's target attribute. It is the first chip if there is none.
const Chip &getChip(gpu::GPUModuleOp kernels);
/// Raises that attribute to `chip`.
void requireChip(gpu::GPUModuleOp kernels, const Chip &chip);

/// The one module that holds all of a program's kernels.
gpu::GPUModuleOp getOrCreateKernelModule(ModuleOp module);

} // namespace mlir::commfuse

#endif // COMMFUSE_TARGET_CHIPS_H
