//===- BundledLinker.cpp - Link with the wheel's own lld ------------------===//
//
// lld runs as a process of its own, since it resets LLVM's global options. With
// no compiler there are no development files, so a program links with the
// shared libraries themselves.
//
//===----------------------------------------------------------------------===//

#include "CodeGen.h"

#include "llvm/Support/Path.h"

#include <dlfcn.h>
#include <link.h>

/// The file of a library that this one depends on.
static llvm::StringRef findLoadedLibrary(const char *name) {
  void *library = dlopen(name, RTLD_LAZY);
  link_map *map = nullptr;
  return library && dlinfo(library, RTLD_DI_LINKMAP,
                           static_cast<void *>(&map)) == 0
             ? map->l_name
             : name;
}

llvm::Expected<std::string> mlir::commfuse::linkSharedObject(StringRef object) {
  Dl_info own{};
  dladdr(reinterpret_cast<void *>(findLoadedLibrary), &own);
  SmallString<128> linker(llvm::sys::path::parent_path(own.dli_fname));
  llvm::sys::path::append(linker, "commfuse-ld");
  return runTool(linker, object, "o",
                 {"-shared", "--no-undefined", "--as-needed",
                  findLoadedLibrary("libm.so.6"),
                  findLoadedLibrary("libc.so.6"),
                  findLoadedLibrary("libgcc_s.so.1")});
}
