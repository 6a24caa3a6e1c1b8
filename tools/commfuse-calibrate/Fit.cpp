//===- Fit.cpp - Fitting a profile to measurements ------------------------===//
//
// Each stage fits its own fields to its own rows, and later stages build on
// earlier ones. A slow network therefore cannot distort the node's figures.
//
//===----------------------------------------------------------------------===//

#include "Fit.h"
#include "LeastSquares.h"

using namespace mlir;
using namespace mlir::commfuse;

namespace {
enum class Stage { Copies, Node, Peers, Network, Gemms };

using Field = double TargetProfile::*;

struct Unknowns {
  /// These tend to move together, so the fit has one more factor for them all.
  /// A log of one collective then also corrects the others.
  SmallVector<Field> latencies;
  SmallVector<Field> rates;
  /// Fields that say how one algorithm compares with another, which differs
  /// less between machines.
  SmallVector<Field> ratios;
};
} // namespace

static Stage getStage(const Measurement &row) {
  if (row.gemm)
    return Stage::Gemms;
  if (!row.collective)
    return Stage::Copies;
  if (row.collective->nodes > 1)
    return Stage::Network;
  return llvm::is_contained(kPeerMethods, row.methods.front()) ? Stage::Peers
                                                               : Stage::Node;
}

static Unknowns getUnknowns(Stage stage, bool isGpu) {
  using P = TargetProfile;
  switch (stage) {
  case Stage::Copies:
    return {{&P::launchUs}, {&P::memoryGbPerS}};
  case Stage::Node:
    return {{&P::collectiveLaunchUs, &P::llStepUs, &P::ll128StartUs,
             &P::ll128StepUs, &P::simpleStartUs, &P::simpleStepUs,
             &P::switchStartUs, &P::allToAllStartUs, &P::signalUs, &P::fenceUs},
            {&P::linkGbPerS, &P::linkContention},
            {&P::ownChunkGbPerS, &P::llShare, &P::ll128Share, &P::switchShare,
             &P::allToAllPeerSteps, &P::allToAllShare}};
  case Stage::Peers:
    return {{&P::signalUs, &P::fenceUs}, {}, {&P::peerShare}};
  case Stage::Network:
    return {{&P::networkLatencyUs, &P::networkBulkLatencyUs, &P::networkStepUs},
            {&P::networkGbPerS}};
  case Stage::Gemms:
    // A GPU's peak rates are known, and a CPU's are not.
    if (isGpu)
      return {{}, {&P::libraryGemmEfficiency}, {&P::tileOverheadUs}};
    return {{}, {&P::tensorTflops, &P::f32Tflops}};
  }
  llvm_unreachable("unknown stage");
}

/// Scales each field by the exponential of its variable. The last variable is
/// the latencies' common factor.
static TargetProfile applyVariables(TargetProfile profile,
                                    const Unknowns &unknowns,
                                    const Vector &variables) {
  // Lets a field leave zero, and return there.
  constexpr double kOffset = 0.02;
  size_t index = 0;
  for (Field field : llvm::concat<const Field>(
           unknowns.latencies, unknowns.rates, unknowns.ratios)) {
    double exponent = variables[index];
    if (index++ < unknowns.latencies.size())
      exponent += variables[variables.size() - 1];
    auto [least, most] = TargetProfile::getRange(field);
    profile.*field = std::clamp(profile.*field + (profile.*field + kOffset) *
                                                     std::expm1(exponent),
                                least, most);
  }
  return profile;
}

/// A source with four times the rows counts twice as much. The mean is 1.
static Vector weighBySource(ArrayRef<Measurement> rows) {
  llvm::StringMap<double> counts;
  for (const Measurement &row : rows)
    ++counts[row.source];
  Vector weights(rows.size());
  for (auto [index, row] : llvm::enumerate(rows))
    weights[index] = 1 / std::sqrt(counts[row.source]);
  return weights * (rows.size() / weights.sum());
}

/// Its square is the error's square for small errors, but grows only in
/// proportion to large ones, so that a stray row cannot pull the fit.
static double soften(double error) {
  constexpr double kNoise = 0.05;
  return error * std::sqrt(2 / (1 + std::hypot(1, error / kNoise)));
}

static TargetProfile fitStage(const TargetProfile &base,
                              const Unknowns &unknowns,
                              ArrayRef<Measurement> rows) {
  // How firmly each variable is held to the base.
  constexpr double kLoose = 0.1;
  std::vector<double> firmness(unknowns.latencies.size(), 1);
  firmness.insert(firmness.end(), unknowns.rates.size(), kLoose);
  firmness.insert(firmness.end(), unknowns.ratios.size(), 1);
  firmness.push_back(kLoose);

  Vector weights = weighBySource(rows);
  double hold = 0;
  auto residualsAt = [&](const Vector &variables) {
    TargetProfile profile = applyVariables(base, unknowns, variables);
    Vector residuals(rows.size() + variables.size());
    for (auto [index, row] : llvm::enumerate(rows))
      residuals[index] = std::sqrt(weights[index]) *
                         soften(std::log(row.predictUs(profile) / row.timeUs));
    for (auto [index, firm] : llvm::enumerate(firmness))
      residuals[rows.size() + index] = hold * firm * variables[index];
    return residuals;
  };

  // A rate that is not the bottleneck has no slope, so it also starts low.
  Vector best;
  double bestCost = std::numeric_limits<double>::infinity();
  for (double lowered : {0.0, -3.0}) {
    Vector variables = Vector::Zero(firmness.size());
    variables[unknowns.latencies.size()] = lowered;
    // Holding firmly at first moves the curves as a whole, so that each
    // algorithm keeps its range of sizes.
    for (double next : {3.0, 0.5, 0.12}) {
      hold = next;
      variables = minimizeSquares(variables, residualsAt);
    }
    if (double cost = residualsAt(variables).squaredNorm(); cost < bestCost) {
      best = variables;
      bestCost = cost;
    }
  }
  return applyVariables(base, unknowns, best);
}

TargetProfile mlir::commfuse::fitProfile(TargetProfile base,
                                         ArrayRef<Measurement> rows) {
  std::map<Stage, std::vector<Measurement>> stages;
  for (const Measurement &row : rows)
    stages[getStage(row)].push_back(row);
  for (const auto &[stage, own] : stages)
    base = fitStage(base, getUnknowns(stage, base.isGpu()), own);
  return base;
}
