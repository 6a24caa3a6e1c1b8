//===- Module.h - PTX loaded onto one GPU -----------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_DRIVER_MODULE_H
#define COMMFUSE_RUNTIME_SIM_DRIVER_MODULE_H

#include "sim/isa/Kernel.h"
#include "sim/machine/Memory.h"

namespace commfuse::runtime::sim {

struct LoadedFunction {
  std::shared_ptr<const Kernel> kernel;
  int gpu = 0;
  uint64_t maxDynamicSharedBytes = 0;
};

class LoadedModule {
public:
  /// Throws if the PTX is malformed or uses what is not simulated.
  LoadedModule(std::string_view ptx, GlobalMemory &memory, int gpu);

  std::map<std::string, LoadedFunction, std::less<>> functions;

private:
  void placeVariables(const ModuleSyntax &syntax, GlobalMemory &memory,
                      int gpu);

  GlobalAddresses addresses;
  /// Each frees its variable's memory.
  std::vector<std::shared_ptr<Region>> variables;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_DRIVER_MODULE_H
