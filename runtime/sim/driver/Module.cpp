//===- Module.cpp - PTX loaded onto one GPU -------------------------------===//

#include "sim/driver/Module.h"

#include "core/Error.h"
#include "sim/machine/Gpu.h"

#include <algorithm>
#include <cstring>

namespace commfuse::runtime::sim {

LoadedModule::LoadedModule(std::string_view ptx, GlobalMemory &memory,
                           int gpu) {
  ModuleSyntax syntax = parsePtx(ptx);
  placeVariables(syntax, memory, gpu);
  for (const FunctionSyntax &entry : syntax.functions) {
    if (!entry.isEntry)
      continue;
    auto kernel = buildKernel(syntax, entry, addresses);
    if (kernel->staticSharedBytes > kDefaultSharedBytesPerBlock)
      fail("kernel '", entry.name, "' has ", kernel->staticSharedBytes,
           " bytes of static shared memory; the limit is ",
           kDefaultSharedBytesPerBlock);
    functions[entry.name] = {
        kernel, gpu, kDefaultSharedBytesPerBlock - kernel->staticSharedBytes};
  }
}

void LoadedModule::placeVariables(const ModuleSyntax &syntax,
                                  GlobalMemory &memory, int gpu) {
  for (const Variable &variable : syntax.variables) {
    if (variable.space != Space::Global && variable.space != Space::Const)
      continue;
    Region *region = memory.allocate(gpu, variable.bytes());
    if (!region)
      fail("no device memory is left for the variable '", variable.name, "'");
    variables.emplace_back(
        region, [&memory](Region *owned) { memory.free(owned->base); });
    addresses[variable.name] = region->base;

    std::ranges::fill(region->bytes, std::byte{0});
    std::byte *next = region->bytes.data();
    for (const Operand &element : variable.initializer) {
      if (element.kind != Operand::Integer && element.kind != Operand::Single &&
          element.kind != Operand::Double)
        fail("the variable '", variable.name,
             "' has an initializer that is not a number");
      uint64_t bits = element.literalAs(variable.type);
      std::memcpy(next, &bits, variable.type.bytes());
      next += variable.type.bytes();
    }
  }
}

} // namespace commfuse::runtime::sim
