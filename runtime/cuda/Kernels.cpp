//===- Kernels.cpp - A program's kernels, loaded on one GPU ---------------===//

#include "cuda/Kernels.h"

namespace commfuse::runtime::cuda {

void Kernel::launch(const uint64_t *parameters, size_t count) const {
  static thread_local std::vector<void *> pointers;
  pointers.resize(count);
  for (size_t i = 0; i < count; ++i)
    pointers[i] = const_cast<uint64_t *>(parameters + i);
  cu::Result result = gpu->driver.launchKernel(
      function, spec.grid[0], spec.grid[1], spec.grid[2], spec.block[0],
      spec.block[1], spec.block[2], spec.sharedBytes, gpu->stream(),
      pointers.data(), nullptr);
  if (result != cu::Result::Success)
    gpu->check(result, "launch " + spec.name);
}

Kernels::Kernels(const Gpu &gpu, const RankSetup &setup)
    : gpu(gpu), module(nullptr, gpu.driver.moduleUnload),
      ranksOnGpu(setup.options.shareGpu ? setup.bootstrap.size : 1) {
  const Program &program = setup.program;
  if (!program.ptx)
    return;
  // The driver knows best whether a cubin fits. The copy aligns it.
  std::vector<std::byte> cubin(program.cubin.begin(), program.cubin.end());
  cu::Module loaded;
  if (cubin.empty() || setup.options.device == COMMFUSE_SIM ||
      gpu.driver.moduleLoadData(&loaded, cubin.data()) != cu::Result::Success)
    gpu.check(gpu.driver.moduleLoadData(&loaded, program.ptx),
              concat("load kernels for ", program.manifest.target, " on ",
                     gpu.description.name));
  module.reset(loaded);
}

cu::Function Kernels::findFunction(const KernelSpec &spec) const {
  if (int most = gpu.description.sharedBytesPerBlock;
      std::cmp_greater(spec.sharedBytes, most))
    fail("kernel ", spec.name, " needs ", spec.sharedBytes,
         " bytes of shared memory, and ", gpu.description.name, " has ", most,
         "; compile for a target like this GPU");
  cu::Function function;
  gpu.check(
      gpu.driver.moduleGetFunction(&function, module.get(), spec.name.c_str()),
      "load kernel " + spec.name);
  if (spec.sharedBytes != 0)
    gpu.check(gpu.driver.funcSetAttribute(
                  function, cu::FunctionAttribute::MaxDynamicSharedSizeBytes,
                  spec.sharedBytes),
              "reserve shared memory for " + spec.name);
  return function;
}

Kernel Kernels::load(const KernelSpec &spec) const {
  return {gpu, findFunction(spec), spec};
}

Kernel Kernels::loadSpinning(KernelSpec spec) const {
  cu::Function function = findFunction(spec);
  int resident = 0;
  gpu.check(gpu.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                &resident, function,
                spec.block[0] * spec.block[1] * spec.block[2],
                spec.sharedBytes),
            "find the occupancy of " + spec.name);
  if (resident == 0)
    fail("kernel ", spec.name, " does not fit on ", gpu.description.name);
  unsigned limit = limitSpinningBlocks(gpu.description.multiprocessors,
                                       resident, ranksOnGpu);
  spec.grid = {std::min(spec.grid[0], limit), 1, 1};
  return {gpu, function, spec};
}

int limitSpinningBlocks(int multiprocessors, int blocksPerMultiprocessor,
                        int ranksOnGpu) {
  if (ranksOnGpu == 1)
    return multiprocessors * blocksPerMultiprocessor;
  // A spinning block may keep all else off its multiprocessor, and what it
  // waits for may come from any kernel of another rank, or from a copy that
  // runs as one. So some multiprocessors stay free.
  int usable = multiprocessors - std::max(1, multiprocessors / 16);
  if (usable < ranksOnGpu)
    fail("a GPU with ", multiprocessors, " multiprocessors holds at most ",
         usable, " virtual ranks, not ", ranksOnGpu);
  return usable / ranksOnGpu;
}

} // namespace commfuse::runtime::cuda
