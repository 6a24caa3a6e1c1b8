//===- TargetProfile.h - The machine that a program is for ------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_TARGETPROFILE_H
#define COMMFUSE_COSTMODEL_TARGETPROFILE_H

#include "llvm/Support/Error.h"

namespace mlir::commfuse {

/// docs/cost-model.md describes each field.
struct TargetProfile {
  static constexpr int64_t kVersion = 1;

  std::string name;
  /// "host", or a chip such as "sm_90".
  std::string arch;
  std::string sources;

  int64_t multiprocessors = 0;
  int64_t sharedMemoryBytes = 0;
  double tensorTflops = 0;
  double f32Tflops = 0;
  double libraryGemmEfficiency = 0;
  double generatedGemmEfficiency = 0;
  double memoryGbPerS = 0;
  double launchUs = 0;

  int64_t ranksPerNode = 0;
  bool peerAccess = false;
  double linkGbPerS = 0;
  double linkLatencyUs = 0;
  double peerCopyUs = 0;
  double signalUs = 0;
  double networkGbPerS = 0;
  double networkLatencyUs = 0;

  bool isGpu() const { return arch != "host"; }

  /// Takes the name of a built-in profile or the path of a JSON file.
  static llvm::Expected<TargetProfile> load(llvm::StringRef nameOrPath);
};

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_TARGETPROFILE_H
