//===- Gpu.cpp - The limits and multiprocessors of one GPU ----------------===//

#include "sim/machine/Gpu.h"

#include "core/Error.h"
#include "sim/machine/Memory.h"

#include <algorithm>

namespace commfuse::runtime::sim {

constexpr unsigned kAssumedRegisters = 32;
constexpr unsigned kSharedGranule = 128;

static uint64_t roundUp(uint64_t value, uint64_t step) {
  return (value + step - 1) / step * step;
}

unsigned registersPerThread(const Kernel &kernel) {
  const LaunchBounds &bounds = kernel.bounds;
  if (bounds.maxRegisters)
    return bounds.maxRegisters;
  if (!kernel.mostRegisters)
    return kAssumedRegisters;
  // With setmaxnreg, the assembler takes as much of that as the bounds allow.
  uint64_t threads =
      roundUp(std::max<uint64_t>(volumeOf(*bounds.threads()), 1), kWarpSize) *
      bounds.minBlocks;
  uint64_t share = Resources().registers / threads;
  return std::clamp<uint64_t>(share - share % kRegisterGranule,
                              kRegisterGranule, kernel.mostRegisters);
}

Resources Resources::ofBlock(const Kernel &kernel, const LaunchShape &shape) {
  return {1, shape.warps(),
          roundUp(registersPerThread(kernel), kRegisterGranule) * kWarpSize *
              shape.warps(),
          roundUp(kReservedSharedBytes + kernel.staticSharedBytes +
                      shape.dynamicSharedBytes,
                  kSharedGranule)};
}

unsigned Resources::capacityFor(const Resources &block) const {
  return std::min({blocks / block.blocks, warps / block.warps,
                   registers / block.registers,
                   sharedBytes / block.sharedBytes});
}

void Resources::add(const Resources &block, int count) {
  blocks += count * block.blocks;
  warps += count * block.warps;
  registers += count * block.registers;
  sharedBytes += count * block.sharedBytes;
}

static bool fitsIn(const Dim3 &dims, const Dim3 &limits) {
  return std::ranges::min(dims) > 0 &&
         std::ranges::equal(dims, limits, std::less_equal());
}

std::string findLaunchProblem(const Kernel &kernel, const LaunchShape &shape,
                              uint64_t maxDynamicSharedBytes) {
  std::string block = concat("a block of ", toString(shape.block), " threads");
  const LaunchBounds &bounds = kernel.bounds;
  if (!fitsIn(shape.grid, {0x7fffffff, 65535, 65535}))
    return concat("a grid of ", toString(shape.grid),
                  " blocks is not possible");
  if (volumeOf(shape.grid) > Agent::kMaxBlocks)
    return concat("a grid of ", toString(shape.grid),
                  " blocks is too large to simulate");
  if (!fitsIn(shape.block, {1024, 1024, 64}) ||
      volumeOf(shape.block) > kMaxThreadsPerBlock)
    return concat(block, " is not possible");
  if (bounds.maxThreads && volumeOf(shape.block) > volumeOf(*bounds.maxThreads))
    return concat(block, " exceeds .maxntid ", toString(*bounds.maxThreads));
  if (bounds.requiredThreads && shape.block != *bounds.requiredThreads)
    return concat(block, " differs from .reqntid ",
                  toString(*bounds.requiredThreads));
  if (!fitsIn(bounds.cluster, {kMaxBlocksPerCluster, 1, 1}))
    return concat("a cluster of ", toString(bounds.cluster),
                  " blocks is not simulated");
  if (shape.grid[0] % bounds.cluster[0])
    return concat("a grid of ", toString(shape.grid),
                  " blocks does not divide into clusters of ",
                  bounds.cluster[0]);
  if (shape.dynamicSharedBytes > maxDynamicSharedBytes)
    return concat(
        shape.dynamicSharedBytes,
        " bytes of dynamic shared memory exceed the function's limit of ",
        maxDynamicSharedBytes);
  if (!Resources().capacityFor(Resources::ofBlock(kernel, shape)))
    return concat(block, " with ", registersPerThread(kernel),
                  " registers each does not fit on a multiprocessor");
  return "";
}

} // namespace commfuse::runtime::sim
