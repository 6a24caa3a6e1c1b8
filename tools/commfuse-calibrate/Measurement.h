//===- Measurement.h - A time that the model should match -------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_CALIBRATE_MEASUREMENT_H
#define COMMFUSE_TOOLS_CALIBRATE_MEASUREMENT_H

#include "commfuse/CostModel/Collectives.h"
#include "commfuse/CostModel/Kernels.h"

#include "llvm/Support/FormatVariadic.h"

#include <set>

namespace mlir::commfuse {

/// The time of whichever of a collective, a GEMM and a copy it has, in a row.
struct Measurement {
  std::string source;
  double timeUs = 0;
  std::optional<Collective> collective;
  /// The collective took the fastest of these.
  ArrayRef<Method> methods = kLibraryMethods;
  std::optional<GemmSize> gemm;
  double copiedBytes = 0;
  /// If so, the input does not say how many nodes the collective spans.
  bool assumesOneNode = false;

  double predictUs(const TargetProfile &profile) const;
  /// Such as "all_reduce, 16 ranks on 2 nodes".
  std::string describe() const;
};

struct Measurements {
  void addDevice(StringRef name) {
    if (!name.empty())
      devices.insert(name.str());
  }

  std::vector<Measurement> rows;
  /// The names of the GPUs that the inputs give.
  std::set<std::string> devices;
  /// Rows that were left out, by the reason.
  std::map<std::string, int64_t> skipped;
};

/// What the user says where the input does not.
struct Hints {
  std::optional<CollectiveKind> collective;
  int64_t ranks = 0, nodes = 0;
  /// Selects rows of a CSV file.
  std::string gpu;
};

template <typename... Values>
llvm::Error makeError(const char *format, Values &&...values) {
  return llvm::createStringError(
      llvm::formatv(format, std::forward<Values>(values)...).str());
}

/// The last collective that `text` names, as "all_reduce" or "AllReduce" do.
std::optional<CollectiveKind> findCollectiveName(StringRef text);

/// Reads fields and keeps the first complaint about them.
class NumberParser {
public:
  /// From `least` to 2^63 - 1.
  int64_t parseCount(StringRef field, StringRef text, int64_t least = 1);
  double parseTime(StringRef field, StringRef text);
  void complain(StringRef field, StringRef wanted, StringRef text);
  llvm::Error takeError() const;

private:
  std::string complaint;
};

/// Whether `text` has the header line of a table that `readCsv` knows.
bool isCsv(StringRef text);
/// These append to `into`, and name `path` and the line in an error.
llvm::Error readCsv(StringRef path, StringRef text, const Hints &hints,
                    Measurements &into);
llvm::Error readNcclLog(StringRef path, StringRef text, const Hints &hints,
                        Measurements &into);
llvm::Error readNcclJson(StringRef path, StringRef text, const Hints &hints,
                         Measurements &into);
/// Decodes a file's bytes, and reads them as whichever of those they are.
llvm::Error readMeasurements(StringRef path, StringRef bytes,
                             const Hints &hints, Measurements &into);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_CALIBRATE_MEASUREMENT_H
