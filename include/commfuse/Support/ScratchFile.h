//===- ScratchFile.h - A file for another program ---------------*- C++ -*-===//

#ifndef COMMFUSE_SUPPORT_SCRATCHFILE_H
#define COMMFUSE_SUPPORT_SCRATCHFILE_H

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Signals.h"

namespace mlir::commfuse {

/// Gone when this is, or when the user interrupts.
struct ScratchFile {
  explicit ScratchFile(llvm::StringRef suffix) {
    llvm::sys::fs::getPotentiallyUniqueTempFileName("commfuse", suffix, path);
    llvm::sys::RemoveFileOnSignal(path);
  }
  ScratchFile(const ScratchFile &) = delete;
  ~ScratchFile() { llvm::sys::fs::remove(path); }

  std::string read() const {
    auto file = llvm::MemoryBuffer::getFile(path);
    return file ? (*file)->getBuffer().trim().str() : "";
  }

  llvm::Error write(llvm::StringRef bytes) const {
    return llvm::writeToOutput(path, [&](llvm::raw_ostream &out) {
      out << bytes;
      return llvm::Error::success();
    });
  }

  llvm::SmallString<64> path;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_SUPPORT_SCRATCHFILE_H
