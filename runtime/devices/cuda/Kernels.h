//===- Kernels.h - A program's kernels, loaded on one GPU -------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_KERNELS_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_KERNELS_H

#include "core/Device.h"
#include "devices/cuda/Gpu.h"

namespace commfuse::runtime::cuda {

class Kernel {
public:
  Kernel(const Gpu &gpu, cu::Function function, schema::Kernel spec)
      : spec(std::move(spec)), gpu(&gpu), function(function) {}

  /// Appends parameters for the next launch: a word, or one of the structs of
  /// ProgramAbi.h.
  template <typename Parameters>
  Kernel &add(const Parameters &parameters) {
    constexpr size_t kWordBytes = 8, kCount = sizeof(Parameters) / kWordBytes;
    for (uint64_t word :
         std::bit_cast<std::array<uint64_t, kCount>>(parameters))
      words.push_back(word);
    return *this;
  }

  /// Appends a tensor map. These follow all words.
  void addTensorMap(const schema::TensorMap &map, Address start, size_t rows);

  /// These launch on the current stream. The first is for a kernel whose blocks
  /// loop over its work, and leaves that many multiprocessors free.
  void launchResident(unsigned keptFree);
  void launch() { launch(spec.blocks); }
  void launch(unsigned blocks);

  schema::Kernel spec;
  /// For `launchResident`.
  unsigned blocksPerMultiprocessor = 0;

private:
  const Gpu *gpu;
  cu::Function function;
  /// These keep their capacity, so only the first launch allocates.
  std::vector<uint64_t> words;
  std::vector<cu::TensorMap> maps;
  std::vector<void *> pointers;
};

/// What each of `sharers` virtual ranks may fill with blocks that wait.
unsigned countOwnMultiprocessors(const GpuDescription &gpu, int sharers);

/// Looking a kernel up also loads it. Left to its first launch, loading could
/// wait for the context to idle while another kernel spins.
class Kernels {
public:
  Kernels(const Gpu &gpu, const RankSetup &setup);

  Kernel load(const schema::Kernel &spec) const;

  /// For a kernel whose blocks loop over its work. Its grid is cut down to what
  /// is resident at once.
  Kernel loadPersistent(const schema::Kernel &spec) const {
    return loadResident(spec, 1);
  }

  /// For a kernel whose blocks also wait for other ranks. The grids of all
  /// ranks on this GPU are then resident together.
  Kernel loadSpinning(const schema::Kernel &spec) const {
    return loadResident(spec, ranksOnGpu);
  }

  /// Why the driver has compiled the PTX although there is a cubin, if it has.
  const std::string &whyCubinIsUnused() const { return cubinRefusal; }

private:
  cu::Function findFunction(const schema::Kernel &spec) const;
  Kernel loadResident(schema::Kernel spec, int sharers) const;

  const Gpu &gpu;
  Owned<cu::Module> module;
  int ranksOnGpu;
  std::string cubinRefusal;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_KERNELS_H
