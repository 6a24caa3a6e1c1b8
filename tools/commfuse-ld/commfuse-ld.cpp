//===- commfuse-ld.cpp - The wheel's linker -------------------------------===//

#include "lld/Common/Driver.h"

#include <vector>

LLD_HAS_DRIVER(elf)

extern "C" int commfuseLdMain(int argc, char **argv) {
  std::vector<const char *> arguments(argv, argv + argc);
  // lld tells the object format from its own name.
  arguments.front() = "ld.lld";
  return lld::lldMain(arguments, llvm::outs(), llvm::errs(),
                      {{lld::Gnu, &lld::elf::link}})
      .retCode;
}
