//===- Compare.h - Compare results with the reference's ---------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_COMPARE_H
#define COMMFUSE_TOOLS_RUN_COMPARE_H

#include "Safetensors.h"

#include <optional>

namespace commfuse::run {

/// An element passes if |actual - expected| <= tolerance * (|expected| + a
/// typical magnitude of the expected tensor). The second term allows for sums
/// that cancel. Integers must be equal.
struct Comparison {
  /// These are of the tensor that came nearest to failing. Its error is the
  /// least tolerance that would have passed.
  double tolerance = 0, worstError = 0;
  /// If so, nothing but the runtime's repeatability was checked.
  bool isWithItself = false;
};

/// By default, each tensor's type sets its tolerance. Throws on a mismatch.
Comparison compare(const TensorMap &actual, const TensorMap &expected,
                   std::optional<double> tolerance);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_COMPARE_H
