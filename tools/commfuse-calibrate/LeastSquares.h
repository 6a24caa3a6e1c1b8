//===- LeastSquares.h - Levenberg-Marquardt ---------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_CALIBRATE_LEASTSQUARES_H
#define COMMFUSE_TOOLS_CALIBRATE_LEASTSQUARES_H

#include "llvm/ADT/STLFunctionalExtras.h"

#include <valarray>

namespace mlir::commfuse {

using Vector = std::valarray<double>;

/// A point near `start` at which the sum of the squared residuals is least. For
/// a few variables, each on a scale of about one.
Vector minimizeSquares(Vector start,
                       llvm::function_ref<Vector(const Vector &)> residualsAt);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_CALIBRATE_LEASTSQUARES_H
