//===- FuzzProgram.cpp - Reads an ELF file, or a manifest -----------------===//

#include "core/ElfFile.h"
#include "core/Manifest.h"

using namespace commfuse::runtime;

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  std::string_view text(data, size);
  try {
    if (text.starts_with('{'))
      Manifest::parse(text);
    else
      readExportedSymbols(std::as_bytes(std::span(text)));
  } catch (const Error &) {
  }
  return 0;
}
