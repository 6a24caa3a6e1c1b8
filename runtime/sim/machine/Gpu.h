//===- Gpu.h - The limits and multiprocessors of one GPU --------*- C++ -*-===//
//
// The limits are those of compute capability 9.0.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_GPU_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_GPU_H

#include "sim/isa/Kernel.h"

namespace commfuse::runtime::sim {

constexpr unsigned kMaxThreadsPerBlock = 1024, kMaxBlocksPerCluster = 8;
constexpr unsigned kRegisterGranule = 8, kMaxRegistersPerThread = 256;
constexpr uint64_t kMaxSharedBytesPerBlock = 227 * 1024;
/// What a block may have unless its function opts in to more.
constexpr uint64_t kDefaultSharedBytesPerBlock = 48 * 1024;

struct LaunchShape {
  Dim3 grid = {1, 1, 1}, block = {1, 1, 1};
  uint64_t dynamicSharedBytes = 0;

  unsigned warps() const {
    return (volumeOf(block) + kWarpSize - 1) / kWarpSize;
  }
};

/// What a multiprocessor has, or what a block takes of it.
struct Resources {
  uint64_t blocks = 32, warps = 64, registers = 65536, sharedBytes = 228 * 1024;

  static Resources ofBlock(const Kernel &kernel, const LaunchShape &shape);

  /// How many such blocks fit.
  unsigned capacityFor(const Resources &block) const;
  void add(const Resources &block, int count);
};

struct Gpu {
  int ordinal = 0;
  /// What is free on each.
  std::vector<Resources> multiprocessors;
};

/// What each thread is taken to have. Only the assembler knows the real number.
unsigned registersPerThread(const Kernel &kernel);

/// Why the hardware would refuse this launch; empty if it would not.
std::string findLaunchProblem(const Kernel &kernel, const LaunchShape &shape,
                              uint64_t maxDynamicSharedBytes);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_GPU_H
