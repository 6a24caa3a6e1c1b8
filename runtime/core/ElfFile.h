//===- ElfFile.h - Inspect a shared object before loading it ----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_ELFFILE_H
#define COMMFUSE_RUNTIME_CORE_ELFFILE_H

#include <map>
#include <span>
#include <string>

namespace commfuse::runtime {

/// The size of each symbol that `file` exports. Throws unless it is a whole
/// shared object: dlopen would map a truncated one and crash on touching it.
std::map<std::string, size_t>
readExportedSymbols(std::span<const std::byte> file);

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_ELFFILE_H
