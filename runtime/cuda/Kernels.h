//===- Kernels.h - A program's kernels, loaded on one GPU -------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CUDA_KERNELS_H
#define COMMFUSE_RUNTIME_CUDA_KERNELS_H

#include "core/Device.h"
#include "cuda/Gpu.h"

namespace commfuse::runtime::cuda {

class Kernel {
public:
  Kernel(const Gpu &gpu, cu::Function function, KernelSpec spec)
      : gpu(&gpu), function(function), spec(std::move(spec)) {}

  /// On the rank's stream.
  void launch(const uint64_t *parameters, size_t count) const;

  /// `Parameters` is one of the structs of ProgramAbi.h.
  template <typename Parameters>
  void launch(const Parameters &parameters) const {
    constexpr size_t kCount = sizeof(Parameters) / sizeof(uint64_t);
    launch(std::bit_cast<std::array<uint64_t, kCount>>(parameters).data(),
           kCount);
  }

private:
  const Gpu *gpu;
  cu::Function function;
  KernelSpec spec;
};

/// Looking a kernel up also loads it. Left to its first launch, loading could
/// wait for the context to idle while another kernel spins.
class Kernels {
public:
  Kernels(const Gpu &gpu, const RankSetup &setup);

  Kernel load(const KernelSpec &spec) const;

  /// For a kernel whose blocks wait for other ranks. Its grid is cut down until
  /// those of all ranks on this GPU are resident together.
  Kernel loadSpinning(KernelSpec spec) const;

private:
  cu::Function findFunction(const KernelSpec &spec) const;

  const Gpu &gpu;
  Owned<cu::Module> module;
  int ranksOnGpu;
};

/// The most blocks that one of `ranksOnGpu` ranks may keep spinning.
int limitSpinningBlocks(int multiprocessors, int blocksPerMultiprocessor,
                        int ranksOnGpu);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_CUDA_KERNELS_H
