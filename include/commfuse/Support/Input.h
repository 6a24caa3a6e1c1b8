//===- Input.h - Users' files, within their limits --------------*- C++ -*-===//

#ifndef COMMFUSE_SUPPORT_INPUT_H
#define COMMFUSE_SUPPORT_INPUT_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

namespace mlir::commfuse {

constexpr size_t kMostSourceBytes = size_t{1} << 30;
constexpr size_t kMostProfileBytes = size_t{16} << 20;
constexpr size_t kMostMeasurementBytes = size_t{256} << 20;

llvm::Error checkSize(size_t bytes, size_t mostBytes);

/// Of MLIR or JSON, whose parsers would overflow their stacks.
llvm::Error checkNesting(llvm::StringRef text);

/// "-" is standard input. A stream is given up as soon as it is too long. The
/// errors here do not name the file.
llvm::Expected<std::string> readInput(llvm::StringRef path, size_t mostBytes);

/// Fails if writing `output` would replace one of `inputs`. "-" is a standard
/// stream.
llvm::Error checkSparesInputs(llvm::StringRef output,
                              llvm::ArrayRef<std::string> inputs);

} // namespace mlir::commfuse

#endif // COMMFUSE_SUPPORT_INPUT_H
