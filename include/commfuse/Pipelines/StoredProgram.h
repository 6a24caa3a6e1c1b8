//===- StoredProgram.h - What a program.so holds ----------------*- C++ -*-===//

#ifndef COMMFUSE_PIPELINES_STOREDPROGRAM_H
#define COMMFUSE_PIPELINES_STOREDPROGRAM_H

#include "commfuse/Pipelines/Compile.h"

#include "llvm/Support/Error.h"

namespace mlir::commfuse {

/// Enough of a compiled program, of any ABI version, to compile it again.
struct StoredProgram {
  static bool isOne(StringRef bytes) { return bytes.starts_with("\177ELF"); }
  static llvm::Expected<StoredProgram> read(StringRef bytes);

  /// Fills in what `choices` leave open, so that results keep their bits where
  /// the program had fixed them. Warns at `loc` if its target was not a
  /// built-in one.
  void complete(Choices &choices, Location loc) const;

  /// It points into the bytes.
  StringRef source;
  Device device = Device::Cpu;
  std::string target, arch;
  /// Whether it has all-reduces, and each must have an algorithm of that kind.
  bool sumsInRankOrder = false, needsMultimem = false;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_PIPELINES_STOREDPROGRAM_H
