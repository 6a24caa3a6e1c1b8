//===- Contest.h - The trials of one op -------------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TUNING_CONTEST_H
#define COMMFUSE_RUNTIME_TUNING_CONTEST_H

#include "tuning/TrialData.h"
#include "tuning/TuningFile.h"

namespace commfuse::runtime {

/// Every rank takes the same steps, since each follows from what all have
/// found.
class Contest {
public:
  /// `candidates` are places in the schedule, of what the machine can run.
  /// `outcome` holds the earlier rejections.
  Contest(const RankSetup &setup, const Op &op, TrialRunner &runner,
          TrialData &data, const TuningFile &file,
          std::vector<size_t> candidates, TuningOutcome outcome)
      : bootstrap(setup.bootstrap), op(op), runner(runner), data(data),
        file(file), candidates(std::move(candidates)), outcome(outcome) {}

  /// Throws if no candidate is right.
  TuningOutcome run();

  /// The microseconds of each candidate at each batch, on the slowest rank.
  nlohmann::json times = nlohmann::json::array();

private:
  const schema::Alternative &get(size_t place) const {
    return op.schedule->alternatives[place];
  }
  std::vector<size_t> listBatches() const;
  /// Those that are right, with the planned one first.
  std::vector<size_t> findContenders(size_t batch);
  bool check(size_t place, size_t batch);
  void runReference(size_t batch);
  /// Runs `trial`, which returns what is wrong with the candidate, or throws
  /// it. False if any rank has found something, which rejects the candidate.
  bool attempt(size_t place, size_t batch,
               const std::function<std::string()> &trial);
  /// Nothing if one has failed meanwhile.
  std::optional<size_t> findFastest(const std::vector<size_t> &contenders,
                                    size_t batch);

  Bootstrap &bootstrap;
  const Op &op;
  TrialRunner &runner;
  TrialData &data;
  const TuningFile &file;
  std::vector<size_t> candidates;
  TuningOutcome outcome;
  std::set<size_t> checked;
  /// Of the results that `data` keeps.
  size_t referenceBatch = 0;
  Milliseconds patience{};
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_TUNING_CONTEST_H
