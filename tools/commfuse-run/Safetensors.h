//===- Safetensors.h - Read and write safetensors files ---------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_SAFETENSORS_H
#define COMMFUSE_TOOLS_RUN_SAFETENSORS_H

#include "OutputFile.h"

#include <map>

namespace commfuse::run {

struct TensorView {
  TensorType type;
  /// Not necessarily aligned.
  std::span<const std::byte> bytes;
};

using TensorMap = std::map<std::string, TensorView>;

/// The views point into `file`. `path` is for errors.
TensorMap readSafetensors(std::span<const std::byte> file,
                          const std::string &path);

void writeSafetensors(const TensorMap &tensors, OutputFile &file);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_SAFETENSORS_H
