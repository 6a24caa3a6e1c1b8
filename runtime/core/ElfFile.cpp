//===- ElfFile.cpp - Inspect a shared object before loading it ------------===//

#include "core/ElfFile.h"

#include "core/Error.h"

#include <cstring>
#include <elf.h>
#include <vector>

namespace commfuse::runtime {
namespace {

using Bytes = std::span<const std::byte>;

Bytes slice(Bytes file, size_t offset, size_t size) {
  if (offset > file.size() || size > file.size() - offset)
    fail("it is truncated");
  return file.subspan(offset, size);
}

template <typename T>
std::vector<T> readTable(Bytes file, size_t offset, size_t count) {
  Bytes bytes = slice(file, offset, count * sizeof(T));
  std::vector<T> table(count);
  std::copy(bytes.begin(), bytes.end(),
            reinterpret_cast<std::byte *>(table.data()));
  return table;
}

std::string readName(Bytes strings, size_t offset) {
  Bytes tail = slice(strings, offset, strings.size() - offset);
  const char *text = reinterpret_cast<const char *>(tail.data());
  return {text, strnlen(text, tail.size())};
}

} // namespace

std::map<std::string, size_t> readExportedSymbols(Bytes file) {
  if (file.size() < SELFMAG || std::memcmp(file.data(), ELFMAG, SELFMAG) != 0)
    fail("it is not a shared object");
  Elf64_Ehdr header = readTable<Elf64_Ehdr>(file, 0, 1).front();
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_type != ET_DYN)
    fail("it is not a 64-bit shared object");
  for (const Elf64_Phdr &segment :
       readTable<Elf64_Phdr>(file, header.e_phoff, header.e_phnum))
    slice(file, segment.p_offset, segment.p_filesz);

  std::map<std::string, size_t> sizes;
  auto sections = readTable<Elf64_Shdr>(file, header.e_shoff, header.e_shnum);
  for (const Elf64_Shdr &section : sections) {
    if (section.sh_type != SHT_DYNSYM || section.sh_link >= sections.size())
      continue;
    const Elf64_Shdr &names = sections[section.sh_link];
    Bytes strings = slice(file, names.sh_offset, names.sh_size);
    for (const Elf64_Sym &symbol : readTable<Elf64_Sym>(
             file, section.sh_offset, section.sh_size / sizeof(Elf64_Sym)))
      if (symbol.st_shndx != SHN_UNDEF)
        sizes[readName(strings, symbol.st_name)] = symbol.st_size;
  }
  return sizes;
}

} // namespace commfuse::runtime
