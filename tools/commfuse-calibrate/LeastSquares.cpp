//===- LeastSquares.cpp - Levenberg-Marquardt -----------------------------===//

#include "LeastSquares.h"

#include <unsupported/Eigen/LevenbergMarquardt>

using namespace mlir::commfuse;

namespace {
struct Problem : Eigen::DenseFunctor<double> {
  Problem(const Vector &start, Residuals residualsAt)
      : DenseFunctor(start.size(), residualsAt(start).size()),
        residualsAt(residualsAt) {}

  int operator()(const Vector &point, Vector &residuals) const {
    residuals = residualsAt(point);
    return 0;
  }

  /// Eigen's own differences shrink with the variable. These stay wide enough
  /// to see across the corner where two algorithms tie.
  int df(const Vector &point, Eigen::MatrixXd &slopes) const {
    constexpr double kProbe = 0.01;
    for (Eigen::Index i = 0; i < point.size(); ++i) {
      Vector probe = kProbe * Vector::Unit(point.size(), i);
      slopes.col(i) =
          (residualsAt(point + probe) - residualsAt(point - probe)) /
          (2 * kProbe);
    }
    return 0;
  }

  Residuals residualsAt;
};
} // namespace

Vector mlir::commfuse::minimizeSquares(Vector start, Residuals residualsAt) {
  Problem problem(start, residualsAt);
  Eigen::LevenbergMarquardt<Problem> solver(problem);
  // A longer first step would move the algorithms out of their ranges of sizes.
  solver.setExternalScaling(true);
  solver.diag().setOnes(start.size());
  solver.setFactor(0.1);
  solver.minimize(start);
  return start;
}
