//===- FuzzMeasurements.cpp - Reads an nccl-tests log, or a CSV file ------===//

#include "Measurement.h"

using namespace mlir::commfuse;

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  static const TargetProfile profile =
      llvm::cantFail(TargetProfile::load("h100-sxm"));
  Measurements found;
  llvm::consumeError(readMeasurements("input", {data, size}, {}, found));
  // What was let through must be fit to calibrate with.
  for (const Measurement &row : found.rows)
    if (!(row.timeUs > 0) || !(row.predictUs(profile) > 0))
      std::abort();
  return 0;
}
