//===- Summary.h - What a successful run prints -----------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_SUMMARY_H
#define COMMFUSE_TOOLS_RUN_SUMMARY_H

#include "Compare.h"
#include "Outcome.h"

namespace commfuse::run {

/// Text, or a JSON object if the options ask for that.
std::string summarize(const Options &options, const Entry &entry,
                      const Outcome &outcome,
                      const std::optional<Comparison> &comparison);

/// The simulator's counters, as JSON text.
std::string formatCounters(const Outcome &outcome);

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_SUMMARY_H
