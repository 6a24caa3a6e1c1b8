//===- LoadSimulator.cpp - Loads the simulator on first use ---------------===//

#include "devices/cuda/Simulator.h"

#include <dlfcn.h>
#include <filesystem>

namespace commfuse::runtime::cuda {

/// Only the file beside the runtime's own is of the same build.
static const Simulator &load() {
  Dl_info own{};
  dladdr(reinterpret_cast<void *>(load), &own);
  std::string path = std::filesystem::weakly_canonical(own.dli_fname)
                         .replace_filename(Simulator::kFile);
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void *entry = library ? dlsym(library, Simulator::kSymbol) : nullptr;
  if (!entry)
    fail("cannot load the simulator: ", dlerror());
  return *static_cast<const Simulator *>(entry);
}

const Simulator &getSimulator() {
  static const Simulator &simulator = load();
  return simulator;
}

} // namespace commfuse::runtime::cuda
