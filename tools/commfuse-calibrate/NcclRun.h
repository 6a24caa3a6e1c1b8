//===- NcclRun.h - One run of nccl-tests ------------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_COMMFUSE_CALIBRATE_NCCLRUN_H
#define COMMFUSE_TOOLS_COMMFUSE_CALIBRATE_NCCLRUN_H

#include "Measurement.h"

#include "llvm/ADT/StringSet.h"

#include <set>

namespace mlir::commfuse {

/// A row's fields as text, by the names of their columns. Those that occur
/// twice are out of place, but for "in-place check".
using NcclRow = std::map<StringRef, std::string>;

/// What a log says about a run, as text or as JSON, and what follows from it.
class NcclRun {
public:
  /// A split run has several groups, which are alike.
  void addRank(int64_t rank, int64_t group, StringRef host);
  bool listsRanks() const { return !ranks.empty(); }
  bool lists(int64_t rank) const { return ranks.contains(rank); }
  void takeRanks(const NcclRun &other);

  llvm::Error addRow(NcclRow row, StringRef path, const Hints &hints,
                     Measurements &into);
  /// Fails if no row has confirmed a number of ranks that was not listed.
  llvm::Error finish() const;

  /// Such as "all_reduce", or empty.
  std::string program;
  /// A collective that other text before the table names.
  std::optional<CollectiveKind> title;
  /// 0 if unknown.
  int64_t ranksPerProcess = 0;
  double unitUs = 1;

private:
  llvm::Expected<CollectiveKind> findKind(NcclRow &row, int64_t parts,
                                          StringRef path,
                                          const Hints &hints) const;
  llvm::Expected<Collective> findGroup(const Hints &hints) const;

  std::set<int64_t> ranks;
  llvm::StringSet<> hosts;
  bool isSplit = false;
  bool assumesOneProcess = false, hasConfirmedRanks = false;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_COMMFUSE_CALIBRATE_NCCLRUN_H
