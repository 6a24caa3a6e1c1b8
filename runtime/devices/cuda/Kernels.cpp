//===- Kernels.cpp - A program's kernels, loaded on one GPU ---------------===//

#include "devices/cuda/Kernels.h"

namespace commfuse::runtime::cuda {

void Kernel::addTensorMap(const schema::TensorMap &map, Address start,
                          size_t rows) {
  constexpr size_t kElementBytes = 2;
  uint64_t extents[] = {map.columns, rows, map.matrices};
  uint64_t strides[] = {map.columns * kElementBytes,
                        rows * map.columns * kElementBytes};
  uint32_t box[] = {static_cast<uint32_t>(map.boxColumns),
                    static_cast<uint32_t>(map.boxRows), 1},
           steps[] = {1, 1, 1};
  gpu->check(gpu->driver.tensorMapEncodeTiled(
                 &maps.emplace_back(), cu::TensorMapType::UInt16,
                 std::size(extents), toPointer(start), extents, strides, box,
                 steps, cu::TensorMapInterleave::None,
                 cu::TensorMapSwizzle::Bytes128,
                 cu::TensorMapPromotion::Bytes128, cu::TensorMapFill::Zero),
             "create a tensor map");
}

void Kernel::launchResident(unsigned keptFree) {
  unsigned all = gpu->description.multiprocessors;
  unsigned limit = (all - std::min(keptFree, all)) * blocksPerMultiprocessor;
  launch(std::clamp(limit - limit % spec.cluster, spec.cluster, spec.blocks));
}

void Kernel::launch(unsigned blocks) {
  for (uint64_t &word : words)
    pointers.push_back(&word);
  for (cu::TensorMap &map : maps)
    pointers.push_back(&map);
  cu::LaunchAttribute early;
  cu::LaunchConfig config{{blocks, 1, 1},   {spec.threads, 1, 1},
                          spec.sharedBytes, gpu->stream(),
                          &early,           1};
  cu::Result result =
      spec.isDependent
          ? gpu->driver.launchKernelEx(&config, function, pointers.data(),
                                       nullptr)
          : gpu->driver.launchKernel(function, blocks, 1, 1, spec.threads, 1, 1,
                                     spec.sharedBytes, gpu->stream(),
                                     pointers.data(), nullptr);
  words.clear();
  maps.clear();
  pointers.clear();
  if (result != cu::Result::Success)
    gpu->check(result, "launch " + spec.name);
}

unsigned countOwnMultiprocessors(const GpuDescription &gpu, int sharers) {
  // A spinning block may keep all else off its multiprocessor, and what it
  // waits for may come from any kernel of another rank, or from a copy that
  // runs as one. So some multiprocessors stay free.
  return (gpu.multiprocessors - std::max(1, gpu.multiprocessors / 16)) /
         sharers;
}

Kernels::Kernels(const Gpu &gpu, const RankSetup &setup)
    : gpu(gpu), module(nullptr, gpu.driver.moduleUnload),
      ranksOnGpu(setup.options.shareGpu ? setup.bootstrap.size : 1) {
  const Program &program = setup.program;
  if (!program.ptx)
    return;
  const GpuDescription &chip = gpu.description;
  if (const std::string &arch = program.manifest.ptxArch;
      arch.ends_with('a') && arch != concat("sm_", chip.major, chip.minor, "a"))
    fail("the program's kernels are for ", arch, " alone, and ", chip.name,
         " is sm_", chip.major, chip.minor, "; compile with --target ",
         chip.nearestTarget);
  // The driver knows best whether a cubin fits. The copy aligns it.
  std::vector<std::byte> cubin(program.cubin.begin(), program.cubin.end());
  cu::Module loaded = nullptr;
  try {
    if (!cubin.empty() && setup.options.device != COMMFUSE_SIM)
      gpu.check(gpu.driver.moduleLoadData(&loaded, cubin.data()),
                concat("load the cubin for ", program.manifest.cubinArch));
  } catch (const Error &error) {
    cubinRefusal = error.what();
    loaded = nullptr;
  }
  if (!loaded)
    gpu.check(gpu.driver.moduleLoadData(&loaded, program.ptx),
              concat("load kernels for ", program.manifest.target, " on ",
                     chip.name));
  module.reset(loaded);
}

cu::Function Kernels::findFunction(const schema::Kernel &spec) const {
  if (!module)
    fail("the program has no PTX for kernel ", spec.name);
  if (int most = gpu.description.sharedBytesPerBlock;
      std::cmp_greater(spec.sharedBytes, most))
    fail("kernel ", spec.name, " needs ", spec.sharedBytes,
         " bytes of shared memory, and ", gpu.description.name, " has ", most,
         "; compile for a target like this GPU");
  cu::Function function;
  gpu.check(
      gpu.driver.moduleGetFunction(&function, module.get(), spec.name.c_str()),
      "load kernel " + spec.name);
  if (!spec.tensorMaps.empty() && spec.threads == abi::kWgmmaThreads) {
    int registers = 0;
    gpu.check(gpu.driver.funcGetAttribute(
                  &registers, cu::FunctionAttribute::Registers, function),
              "inspect kernel " + spec.name);
    if (registers != abi::kWgmmaRegisters)
      fail("kernel ", spec.name, " was assembled with ", registers,
           " registers a thread, and would hang without ", abi::kWgmmaRegisters,
           "; compile with a CUDA toolkit that this driver supports");
  }
  if (spec.sharedBytes != 0)
    gpu.check(gpu.driver.funcSetAttribute(
                  function, cu::FunctionAttribute::MaxDynamicSharedSizeBytes,
                  spec.sharedBytes),
              "reserve shared memory for " + spec.name);
  return function;
}

Kernel Kernels::load(const schema::Kernel &spec) const {
  return {gpu, findFunction(spec), spec};
}

Kernel Kernels::loadResident(schema::Kernel spec, int sharers) const {
  cu::Function function = findFunction(spec);
  int resident = 0;
  gpu.check(gpu.driver.occupancyMaxActiveBlocksPerMultiprocessor(
                &resident, function, spec.threads, spec.sharedBytes),
            "find the occupancy of " + spec.name);
  if (resident == 0)
    fail("kernel ", spec.name, " does not fit on ", gpu.description.name);

  unsigned multiprocessors = gpu.description.multiprocessors;
  unsigned limit = multiprocessors * resident;
  if (sharers > 1) {
    limit = countOwnMultiprocessors(gpu.description, sharers);
    if (limit < spec.cluster)
      fail("a GPU with ", multiprocessors, " multiprocessors holds at most ",
           countOwnMultiprocessors(gpu.description, 1) / spec.cluster,
           " virtual ranks, not ", sharers);
  }
  spec.blocks = std::min(spec.blocks, limit - limit % spec.cluster);
  if (spec.isDependent) {
    int version = 0;
    gpu.check(gpu.driver.driverGetVersion(&version),
              "ask for the driver's version");
    // Blocks that come early would take the room of other virtual ranks.
    spec.isDependent =
        sharers == 1 && version >= cu::kProgrammaticGraphsVersion;
  }
  Kernel kernel(gpu, function, spec);
  kernel.blocksPerMultiprocessor = resident;
  return kernel;
}

} // namespace commfuse::runtime::cuda
