//===- Compare.h - Compare results with the reference's ---------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_COMPARE_H
#define COMMFUSE_TOOLS_RUN_COMPARE_H

#include "Safetensors.h"

namespace commfuse::run {

/// An element passes if |actual - expected| <= tolerance * (|expected| + the
/// root mean square of the expected tensor). The second term allows for sums
/// that cancel. Integers must be equal.
struct Comparison {
  double tolerance;
  /// The least tolerance that would have passed.
  double worstError = 0;
};

/// The tolerance suits the narrowest floating-point type in `source`. Throws on
/// a mismatch.
Comparison compare(const TensorMap &actual, const TensorMap &expected,
                   std::string_view source);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_COMPARE_H
