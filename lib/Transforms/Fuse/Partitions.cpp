//===- Partitions.cpp - Which all-to-alls to put together -----------------===//

#include "Partitions.h"

#include "commfuse/Dialect/CommFuse/Tables.h"

#include <set>

using namespace mlir;
using namespace mlir::commfuse;

/// Marks a candidate that joins no other.
static constexpr int64_t kAlone = -1;

double mlir::commfuse::aloneUs(const CostModel &model,
                               const Candidate &candidate) {
  if (isa<AllToAllVOp>(candidate.op))
    return timeTables(model, candidate.load).getUs();
  const TargetProfile &profile = model.getProfile();
  Collective collective = candidate.load.getCollective(candidate.load.bytes);
  double us = libraryUs(profile, collective) +
              model.copiesUs(findLayoutCopies(candidate.op, !profile.isGpu()));
  return profile.isGpu() ? std::min(us, collectiveUs(profile, collective,
                                                     Algorithm::OneShot))
                         : us;
}

/// Candidates with one key go together, as far as an op has room.
static Partition groupBy(ArrayRef<Candidate> candidates,
                         function_ref<int64_t(const Candidate &)> keyOf) {
  struct Open {
    size_t group, tables;
  };
  Partition partition;
  llvm::SmallDenseMap<int64_t, Open> open;
  for (auto [place, candidate] : llvm::enumerate(candidates)) {
    int64_t key = keyOf(candidate);
    auto [entry, isNew] = open.try_emplace(key);
    Open &latest = entry->second;
    if (isNew || key == kAlone ||
        latest.tables + candidate.load.tables > kMostTables) {
      latest = {partition.size(), 0};
      partition.emplace_back();
    }
    latest.tables += candidate.load.tables;
    partition[latest.group].push_back(place);
  }
  return partition;
}

/// The last dimension that its tables share. Vectors have rows of one element.
static int64_t getWidth(const Candidate &candidate) {
  auto widths =
      llvm::map_to_vector(getTransfers(candidate.op), [](auto &table) {
        RankedTensorType type = getLargestType(table.input);
        return type.getRank() == 1 ? 1 : type.getShape().back();
      });
  return llvm::all_equal(widths) ? widths.front() : kAlone;
}

static int64_t getInputBytes(const Candidate &candidate) {
  return llvm::sum_of(
      llvm::map_range(getTransfers(candidate.op), [](const Transfer &table) {
        return getSizeInBytes(table.input);
      }));
}

namespace {
class Search {
public:
  Search(ArrayRef<Candidate> candidates, const CostModel &model, bool overlaps)
      : candidates(candidates), model(model), overlaps(overlaps) {
    for (const Candidate &candidate : candidates)
      aloneTimes.push_back(aloneUs(model, candidate));
  }

  Partition run() && {
    std::set<double> limits;
    for (const Candidate &candidate : candidates)
      limits.insert(llvm::NextPowerOf2(candidate.load.bytes));
    // From the fewest groups on, so that those win a tie.
    for (double limit : llvm::reverse(limits))
      for (int64_t runs : {1, 2, 3, 4, 6, 8, 16})
        for (int64_t largeKey : {kAlone, 2 * runs})
          for (bool separatesKinds : {false, true})
            consider(cut(limit, runs, largeKey, separatesKinds));
    consider(groupBy(candidates, [](auto &) { return kAlone; }));
    return std::move(best);
  }

private:
  /// Cuts the candidates below `limit` bytes into `runs` of about equal size.
  Partition cut(double limit, int64_t runs, int64_t largeKey,
                bool separatesKinds) const {
    double total = 1, passed = 0;
    for (const Candidate &candidate : candidates)
      total += candidate.load.bytes < limit ? candidate.load.bytes : 0;
    return groupBy(candidates, [&](const Candidate &candidate) {
      double bytes = candidate.load.bytes;
      if (bytes >= limit)
        return largeKey;
      passed += bytes;
      auto run = static_cast<int64_t>((passed - bytes / 2) / total * runs);
      return 2 * run + (separatesKinds && candidate.load.tablesWithCounts > 0);
    });
  }

  void consider(Partition partition) {
    if (double us = estimate(partition); us < bestUs) {
      bestUs = us;
      best = std::move(partition);
    }
  }

  double estimate(const Partition &partition) const {
    const TargetProfile &profile = model.getProfile();
    double workUs = 0, linksUs = 0, serialUs = 0;
    // When each group is done, and the work that waits for it.
    SmallVector<std::pair<double, double>> arrivals;
    for (ArrayRef<size_t> group : partition) {
      TableLoad load;
      double afterUs = 0;
      for (size_t place : group) {
        load += candidates[place].load;
        workUs += candidates[place].beforeUs;
        afterUs += candidates[place].afterUs;
      }
      double us = std::max(group.size() == 1 ? aloneTimes[group.front()]
                                             : timeTables(model, load).getUs(),
                           profile.hostCallUs);
      linksUs = std::max(linksUs, workUs) + us;
      arrivals.emplace_back(linksUs, afterUs);
      serialUs += us + afterUs;
    }
    serialUs += workUs;
    for (auto [doneUs, afterUs] : arrivals)
      workUs = std::max(workUs, doneUs) + afterUs;
    return overlaps ? workUs + profile.overlapShare * (serialUs - workUs)
                    : serialUs;
  }

  ArrayRef<Candidate> candidates;
  const CostModel &model;
  bool overlaps;
  std::vector<double> aloneTimes;
  Partition best;
  double bestUs = std::numeric_limits<double>::infinity();
};
} // namespace

Partition mlir::commfuse::makePartition(ArrayRef<Candidate> candidates,
                                        GroupMode mode, int64_t thresholdBytes,
                                        const CostModel &model, bool overlaps) {
  if (mode == GroupMode::Auto && candidates.size() > 1)
    return Search(candidates, model, overlaps).run();
  return groupBy(candidates, [&](const Candidate &candidate) -> int64_t {
    if (mode == GroupMode::ByDim)
      return getWidth(candidate);
    bool joins = mode == GroupMode::Threshold
                     ? getInputBytes(candidate) < thresholdBytes
                     : mode == GroupMode::All;
    return joins ? 0 : kAlone;
  });
}
