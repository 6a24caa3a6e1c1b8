//===- Contest.cpp - The trials of one op ---------------------------------===//

#include "tuning/Contest.h"

namespace commfuse::runtime {

constexpr Milliseconds kLeastTrialPatience(1000);

std::vector<size_t> Contest::listBatches() const {
  size_t most = op.maxBatch;
  std::set<size_t, std::greater<>> batches{most, 1};
  bool hasRivals = false;
  for (size_t place : candidates) {
    batches.insert(std::min(get(place).maxBatch, most));
    hasRivals |= get(place).isRival;
  }
  for (size_t batch = most; hasRivals && batch > 1;)
    batches.insert(batch = (batch + 1) / 2);
  std::vector list(batches.begin(), batches.end());
  list.resize(std::min(list.size(), TuningOutcome::kMostWinners));
  return list;
}

bool Contest::attempt(size_t place, size_t batch,
                      const std::function<std::string()> &trial) {
  struct Finding {
    char text[400];
  } own{};
  try {
    trial().copy(own.text, sizeof(own.text) - 1);
  } catch (const TrialFailure &error) {
    std::string_view(error.what()).copy(own.text, sizeof(own.text) - 1);
    // If it has taken the device with it, the next start must know.
    file.write({.rejected = std::bitset(outcome.rejected).set(place)});
  }
  std::vector<Finding> all = bootstrap.allGather(own);
  auto found = std::ranges::find_if(
      all, [](const Finding &each) { return each.text[0] != 0; });
  if (found == all.end())
    return true;
  outcome.rejected.set(place);
  if (bootstrap.rank == 0)
    std::fprintf(
        stderr, "%s\n",
        concat("commfuse: WARNING: ", op.describe(), ": '",
               describeCandidate(get(place)),
               "' has failed its check, and will not be used. On rank ",
               found - all.begin(),
               op.maxBatch > 1 ? concat(" with a batch of ", batch) : "", ": ",
               found->text)
            .c_str());
  runner.recover();
  return false;
}

void Contest::runReference(size_t batch) {
  if (std::exchange(referenceBatch, batch) == batch)
    return;
  data.reset(batch, /*set=*/0);
  bootstrap.barrier();
  double us = runner.run(get(op.schedule->trial->reference),
                         data.makeCall(batch), 1, kLeastTrialPatience);
  constexpr double kSlowest = 20;
  patience = kLeastTrialPatience +
             Milliseconds(
                 runner.measuresTime() ? std::lround(kSlowest * us / 1e3) : 0);
  data.keepResults(batch);
  bootstrap.barrier();
}

bool Contest::check(size_t place, size_t batch) {
  if (outcome.rejected[place])
    return false;
  // Its largest and its smallest batch are checked.
  if (place == op.schedule->trial->reference ||
      (!checked.insert(place).second && batch > 1))
    return true;
  runReference(batch);
  // Other data comes first, for a candidate that reads before it has arrived.
  // Those calls follow each other at once, as a job's do.
  for (unsigned set : {1, 0}) {
    data.reset(batch, set);
    bootstrap.barrier();
    if (!attempt(place, batch, [&] {
          runner.run(get(place), data.makeCall(batch), set == 0 ? 1 : 2,
                     patience);
          return set == 0 ? data.findDifference(batch) : "";
        }))
      return false;
  }
  return true;
}

std::vector<size_t> Contest::findContenders(size_t batch) {
  std::vector<size_t> contenders;
  std::set<std::string> names;
  for (size_t place : candidates) {
    std::string name = describeCandidate(get(place));
    if (get(place).maxBatch >= batch && !names.contains(name) &&
        (contenders.empty() || get(place).isRival) && check(place, batch)) {
      contenders.push_back(place);
      names.insert(name);
    }
  }
  if (contenders.empty())
    fail(op.describe(), " has no candidate that this machine can run, and that "
                        "passes its check");
  return contenders;
}

std::optional<size_t>
Contest::findFastest(const std::vector<size_t> &contenders, size_t batch) {
  constexpr double kBurstUs = 1500, kMostCalls = 500;
  // Long calls get fewer rounds, to keep an op's trials short.
  constexpr size_t kLeastRounds = 3, kMostRounds = 15;
  double budgetUs = 5e4 * contenders.size() * batch / op.maxBatch;
  runReference(referenceBatch == 0 ? batch : referenceBatch);

  // The candidates take turns, so that all meet the same disturbances. The
  // first round only finds the length of a burst.
  std::map<size_t, std::vector<double>> rounds;
  for (size_t round = 0;
       round <= kLeastRounds || (round <= kMostRounds && budgetUs > 0);
       ++round) {
    for (size_t place : contenders) {
      int calls = round == 0 ? 2
                             : std::clamp(kBurstUs / rounds[place].back(), 2.0,
                                          kMostCalls);
      double us = 0;
      if (!attempt(place, batch, [&] {
            us = runner.run(get(place), data.makeCall(batch), calls,
                            calls * patience);
            return std::string();
          }))
        return std::nullopt;
      rounds[place].push_back(std::ranges::max(bootstrap.allGather(us)));
      budgetUs -= calls * rounds[place].back();
    }
  }

  std::map<size_t, double> medians;
  for (auto &[place, all] : rounds) {
    std::sort(all.begin() + 1, all.end());
    medians[place] = all[(all.size() + 1) / 2];
    times.push_back({{"batch", batch},
                     {"candidate", describeCandidate(get(place))},
                     {"time_us", medians[place]}});
  }
  return std::ranges::min(contenders, {},
                          [&](size_t place) { return medians[place]; });
}

TuningOutcome Contest::run() {
  outcome.winners = {};
  size_t count = 0;
  for (size_t batch : listBatches()) {
    std::optional<size_t> winner;
    while (!winner) {
      std::vector<size_t> contenders = findContenders(batch);
      winner = runner.measuresTime() && get(contenders.back()).isRival
                   ? findFastest(contenders, batch)
                   : contenders.front();
    }
    // One that fails at a small batch may have won at a larger.
    if (std::ranges::any_of(std::span(outcome.winners).first(count),
                            [&](TuningOutcome::Winner earlier) {
                              return outcome.rejected[earlier.alternative];
                            })) {
      times.clear();
      return run();
    }
    if (count == 0 || outcome.winners[count - 1].alternative != *winner)
      outcome.winners[count++] = {static_cast<uint32_t>(batch),
                                  static_cast<uint32_t>(*winner)};
  }
  return outcome;
}

} // namespace commfuse::runtime
