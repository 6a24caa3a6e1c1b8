//===- LeastSquares.h - Levenberg-Marquardt ---------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_CALIBRATE_LEASTSQUARES_H
#define COMMFUSE_TOOLS_CALIBRATE_LEASTSQUARES_H

#include "llvm/ADT/STLFunctionalExtras.h"

#include <Eigen/Core>

namespace mlir::commfuse {

using Vector = Eigen::VectorXd;
using Residuals = llvm::function_ref<Vector(const Vector &)>;

/// A point near `start` at which the sum of the squared residuals is least. For
/// a few variables, each on a scale of about one.
Vector minimizeSquares(Vector start, Residuals residualsAt);

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_CALIBRATE_LEASTSQUARES_H
