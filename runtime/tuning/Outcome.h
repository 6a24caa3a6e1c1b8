//===- Outcome.h - A verdict as ranks pass and store it ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TUNING_OUTCOME_H
#define COMMFUSE_RUNTIME_TUNING_OUTCOME_H

#include "core/Verdict.h"

#include <bitset>

namespace commfuse::runtime {

/// Alternatives are named by their places in the schedule.
struct TuningOutcome {
  struct Winner {
    uint32_t maxBatch = 0, alternative = 0;
    bool operator==(const Winner &) const = default;
  };
  /// So that an outcome is one message of the bootstrap.
  static constexpr size_t kMostWinners = 56;

  /// False if the trials did not come to their end.
  bool isComplete() const { return winners.front().maxBatch != 0; }

  Verdict toVerdict(const schema::Schedule &schedule) const {
    Verdict verdict;
    for (auto [maxBatch, alternative] : winners)
      if (maxBatch != 0)
        verdict.choices.insert(verdict.choices.begin(),
                               {&schedule.alternatives[alternative], maxBatch});
    for (size_t place = 0; place < schedule.alternatives.size(); ++place)
      if (rejected[place])
        verdict.rejected.insert(&schedule.alternatives[place]);
    return verdict;
  }

  /// From the largest batch down, and then zeros.
  std::array<Winner, kMostWinners> winners{};
  std::bitset<schema::Schedule::kMostAlternatives> rejected;
};

/// Such as "pipeline <chunks = 4>".
inline std::string describeCandidate(const schema::Alternative &alternative) {
  return alternative.variant.empty()
             ? alternative.name
             : alternative.name + " " + alternative.variant;
}

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_TUNING_OUTCOME_H
