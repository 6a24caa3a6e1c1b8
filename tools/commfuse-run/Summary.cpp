//===- Summary.cpp - What a successful run prints -------------------------===//

#include "Summary.h"

#include "Stopwatch.h"

#include <iomanip>
#include <nlohmann/json.hpp>

namespace commfuse::run {
namespace {

using Json = nlohmann::json;

std::string toText(const Json &summary) {
  auto text = [&](const char *key) {
    return summary.at(key).get<std::string>();
  };
  std::ostringstream out;
  out << text("function") << ": " << summary["calls"] << " call(s) on "
      << summary["ranks"]
      << (summary.value("virtual_ranks", false) ? " virtual" : "")
      << " rank(s), device " << text("device");
  if (text("device") == "cuda")
    out << " (" << text("gpu") << ")";
  if (summary.value("collectives", "") == "emulated")
    out << "; only rank 0 ran, so the results mean nothing";
  out << "\n";
  if (summary.contains("check"))
    out << std::setprecision(2) << "check passed against "
        << summary.value("expected", "the unfused program on the CPU")
        << ": worst error " << summary["worst_error"].get<double>()
        << ", tolerance " << summary["tolerance"].get<double>() << "\n";
  if (summary.value("reference_is_the_program", false))
    out << "but the reference is the very same program, so this does not show "
           "that the results are right\n";
  if (summary.contains("median_us"))
    out << std::fixed << std::setprecision(1)
        << summary["median_us"].get<double>()
        << " us per call on the slowest rank, " << text("basis")
        << (text("device") == "sim"
                ? ": the simulator's own time, and no GPU time"
                : "")
        << "\n";
  return out.str();
}

} // namespace

std::string summarize(const Options &options, const Entry &entry,
                      const Outcome &outcome,
                      const std::optional<Comparison> &comparison) {
  const Outcome::Notes &notes = outcome.notes();
  Json summary = Json::parse(&notes.report[0]);
  summary.erase("sim_counters");
  summary.update({{"version", 1},
                  {"function", entry.name},
                  {"ranks", entry.info().rankCount},
                  {"calls", options.calls},
                  {"target", entry.info().target}});
  if (comparison)
    summary.update({{"check", "passed"},
                    {"worst_error", comparison->worstError},
                    {"tolerance", comparison->tolerance},
                    {"reference_is_the_program", comparison->isWithItself}});
  if (!options.expected.empty())
    summary["expected"] = "the expected outputs";
  if (options.bench)
    summary.update({{"median_us", notes.medianMicroseconds},
                    {"timed_calls", notes.timedCalls},
                    {"basis", describeBasis(options.rank)}});
  if (options.bench && entry.maxBatch > 1)
    summary["timed_batch"] = outcome.timedBatch();
  return options.json ? summary.dump() + "\n" : toText(summary);
}

std::string formatCounters(const Outcome &outcome) {
  return Json::parse(&outcome.notes().report[0]).at("sim_counters").dump(2) +
         "\n";
}

} // namespace commfuse::run
