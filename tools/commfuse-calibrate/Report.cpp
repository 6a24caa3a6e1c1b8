//===- Report.cpp - How well a profile matches measurements ---------------===//

#include "Report.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;
using llvm::formatv;

static double getError(const TargetProfile &profile, const Measurement &row) {
  return std::abs(row.predictUs(profile) / row.timeUs - 1);
}

/// By nearest rank.
static double getQuantile(std::vector<double> errors, double share) {
  llvm::sort(errors);
  return errors[static_cast<size_t>(std::ceil(share * errors.size())) - 1];
}

void mlir::commfuse::printErrors(const TargetProfile &profile,
                                 const Measurements &measured,
                                 raw_ostream &out) {
  llvm::MapVector<std::string, std::vector<double>, llvm::StringMap<unsigned>>
      series;
  for (const Measurement &row : measured.rows)
    series[row.describe()].push_back(getError(profile, row));
  for (const Measurement &row : measured.rows)
    series["all"].push_back(getError(profile, row));

  out << formatv("{0,-44} {1,5} {2,8} {3,8} {4,8}\n",
                 "Error of predicted against measured", "rows", "median",
                 "90th", "worst");
  for (const auto &[name, errors] : series)
    out << formatv("{0,-44} {1,5} {2,8:P1} {3,8:P1} {4,8:P1}\n", name,
                   errors.size(), getQuantile(errors, 0.5),
                   getQuantile(errors, 0.9), getQuantile(errors, 1));
  for (const auto &[reason, count] : measured.skipped)
    out << formatv("Left out {0} row(s) {1}.\n", count, reason);
}

json::Value mlir::commfuse::describeErrors(const TargetProfile &profile,
                                           const Measurements &measured) {
  json::Array rows;
  std::vector<double> errors;
  for (const Measurement &row : measured.rows) {
    errors.push_back(getError(profile, row));
    json::Object described{{"source", json::fixUTF8(row.source)},
                           {"series", row.describe()},
                           {"measured_us", row.timeUs},
                           {"predicted_us", row.predictUs(profile)}};
    if (row.collective)
      described["bytes"] = row.collective->bytes;
    rows.push_back(std::move(described));
  }
  json::Object skipped;
  for (const auto &[reason, count] : measured.skipped)
    skipped[reason] = count;
  return json::Object{{"version", 1},
                      {"target", profile.name},
                      {"median_error", getQuantile(errors, 0.5)},
                      {"p90_error", getQuantile(errors, 0.9)},
                      {"skipped", std::move(skipped)},
                      {"rows", std::move(rows)}};
}
