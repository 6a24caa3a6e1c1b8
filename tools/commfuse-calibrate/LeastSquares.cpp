//===- LeastSquares.cpp - Levenberg-Marquardt -----------------------------===//

#include "LeastSquares.h"

#include <vector>

using namespace mlir::commfuse;

static double dot(const Vector &a, const Vector &b) { return (a * b).sum(); }

/// The damped normal equations are positive definite, so they need no pivoting.
static Vector solveStep(const std::vector<Vector> &slopes,
                        const Vector &residuals, double damping) {
  size_t count = slopes.size();
  std::vector<Vector> matrix(count, Vector(count));
  Vector step(count);
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = 0; j < count; ++j)
      matrix[i][j] = dot(slopes[i], slopes[j]) + (i == j ? damping : 0);
    step[i] = -dot(slopes[i], residuals);
  }
  for (size_t i = 0; i < count; ++i)
    for (size_t j = 0; j < count; ++j) {
      double factor = i == j ? 0 : matrix[j][i] / matrix[i][i];
      matrix[j] -= Vector(factor * matrix[i]);
      step[j] -= factor * step[i];
    }
  for (size_t i = 0; i < count; ++i)
    step[i] /= matrix[i][i];
  return step;
}

Vector mlir::commfuse::minimizeSquares(
    Vector start, llvm::function_ref<Vector(const Vector &)> residualsAt) {
  constexpr int kMostSteps = 100;
  // Wide enough to see across the corner where two algorithms tie.
  constexpr double kProbe = 0.01;
  Vector point = std::move(start), residuals = residualsAt(point);
  double damping = 1;
  for (int step = 0; step < kMostSteps; ++step) {
    std::vector<Vector> slopes;
    for (size_t i = 0; i < point.size(); ++i) {
      Vector probe(point.size());
      probe[i] = kProbe;
      slopes.emplace_back(
          (residualsAt(point + probe) - residualsAt(point - probe)) /
          (2 * kProbe));
    }
    for (;; damping *= 4) {
      if (damping > 1e6)
        return point;
      Vector next = point + solveStep(slopes, residuals, damping);
      Vector nextResiduals = residualsAt(next);
      if (dot(nextResiduals, nextResiduals) < dot(residuals, residuals)) {
        point = std::move(next);
        residuals = std::move(nextResiduals);
        break;
      }
    }
    damping /= 4;
  }
  return point;
}
