//===- FuzzPtx.cpp - Parses PTX, and decodes its kernels ------------------===//

#include "core/Error.h"
#include "sim/isa/Kernel.h"

using namespace commfuse::runtime;

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  try {
    sim::ModuleSyntax syntax = sim::parsePtx({data, size});
    // Real variables would take up to a GPU's memory.
    sim::GlobalAddresses addresses;
    for (const sim::Variable &variable : syntax.variables)
      if (variable.space == sim::Space::Global ||
          variable.space == sim::Space::Const)
        addresses[variable.name] = 1 << 20;
    for (const sim::FunctionSyntax &function : syntax.functions)
      if (function.isEntry)
        sim::buildKernel(syntax, function, addresses);
  } catch (const Error &) {
  }
  return 0;
}
