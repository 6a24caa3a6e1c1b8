//===- TargetProfile.h - The machine that a program is for ------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_TARGETPROFILE_H
#define COMMFUSE_COSTMODEL_TARGETPROFILE_H

#include "llvm/Support/Error.h"

#include <map>

namespace mlir::commfuse {

/// A tile that was timed on the machine.
struct TunedGemm {
  /// "gemm", "all_gather_gemm" or "gemm_reduce_scatter".
  std::string kind;
  int64_t m = 0, n = 0, k = 0;
  bool transposed = false;
  /// As a TileAttr is written.
  std::string tile;
  double timeUs = 0;
};

/// An op on one node, as commfuse-tune has timed it.
struct MeasuredOp {
  auto operator<=>(const MeasuredOp &) const = default;

  /// All but its size, such as "all_reduce sum bf16".
  std::string op;
  int64_t ranks = 0;
  /// The rows of a product, or else bytes.
  int64_t size = 0;
};

/// By the candidates' names.
using MeasuredTimes = std::map<std::string, double, std::less<>>;

/// docs/profiles.md describes each field.
struct TargetProfile {
  static constexpr int64_t kVersion = 1;

  std::string name;
  /// "host", or a chip such as "sm_90".
  std::string arch;
  std::vector<std::string> sources;

  // The chip.
  int64_t multiprocessors = 0;
  int64_t sharedMemoryBytes = 0;
  double tensorTflops = 0;
  double f32Tflops = 0;
  double memoryGbPerS = 0;
  double multiprocessorGbPerS = 0;
  double memoryLatencyUs = 0;
  double launchUs = 0;
  double hostCallUs = 0;

  // GEMMs.
  double libraryGemmEfficiency = 0;
  double tileOverheadUs = 0;
  double mmaSyncShare = 0;
  double wgmmaShare = 0;

  // The node.
  int64_t ranksPerNode = 0;
  bool peerAccess = false;
  bool multicast = false;
  double linkGbPerS = 0;
  double linkContention = 0;

  // The library's collectives.
  double collectiveLaunchUs = 0;
  double ownChunkGbPerS = 0;
  double llStepUs = 0;
  double llShare = 0;
  double ll128StartUs = 0;
  double ll128StepUs = 0;
  double ll128Share = 0;
  double simpleStartUs = 0;
  double simpleStepUs = 0;
  double switchStartUs = 0;
  double switchShare = 0;
  double allToAllStartUs = 0;
  double allToAllPeerSteps = 0;
  double allToAllShare = 0;
  double overlapShare = 0;

  // Kernels and copy engines that work on peers' memory.
  double signalUs = 0;
  double fenceUs = 0;
  double peerShare = 0;
  double peerCopyUs = 0;
  double copyEngineShare = 0;
  double fusedStartUs = 0;

  // Pipelines around the library's GEMM. A profile may leave these out.
  double pipelineStepUs = 7;
  double weightReloadShare = 1;

  // A profile may leave these out too.
  double l2Bytes = 40e6;
  double l2Speedup = 3.3;
  double modelError = 0.1;

  // Between nodes.
  double networkGbPerS = 0;
  double networkLatencyUs = 0;
  double networkBulkLatencyUs = 0;
  double networkStepUs = 0;

  std::vector<TunedGemm> tunedGemms;
  std::map<MeasuredOp, MeasuredTimes> measurements;

  /// Also between two measured sizes, if one is at most twice the other.
  std::optional<double> findMeasuredUs(const MeasuredOp &op,
                                       llvm::StringRef candidate) const;

  bool isGpu() const { return arch != "host"; }

  /// Takes the name of a built-in profile or the path of a JSON file.
  static llvm::Expected<TargetProfile> load(llvm::StringRef nameOrPath);

  static bool isBuiltIn(llvm::StringRef name);

  /// Writes what `load` reads, with five significant digits.
  void print(llvm::raw_ostream &out) const;

  /// The least and the greatest value that `load` takes for `field`.
  static std::pair<double, double> getRange(double TargetProfile::*field);
};

/// 1 GB/s is 1000 bytes a microsecond.
inline double transferUs(double bytes, double gbPerS) {
  return bytes / (gbPerS * 1e3);
}

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_TARGETPROFILE_H
