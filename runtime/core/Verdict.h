//===- Verdict.h - What tuning has found out about an op --------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_VERDICT_H
#define COMMFUSE_RUNTIME_CORE_VERDICT_H

#include "core/Manifest.h"

#include <map>
#include <set>

namespace commfuse::runtime {

/// An alternative, for the calls up to some batch.
struct Choice {
  const schema::Alternative *alternative;
  size_t maxBatch;
};

struct Verdict {
  /// In the order of their batches.
  std::vector<Choice> choices;
  std::set<const schema::Alternative *> rejected;
  /// If so, `choices` are the candidates, and each must be ready to run.
  bool isPending = false;
};

using Verdicts = std::map<const schema::Schedule *, Verdict>;

inline bool isOnTrial(const Op &op, const Verdicts &verdicts) {
  auto found = verdicts.find(op.schedule);
  return found != verdicts.end() && found->second.isPending;
}

/// A call takes the first that has its batch, and that the machine can run.
inline std::vector<Choice> listChoices(const Op &op, const Verdicts &verdicts) {
  auto found = verdicts.find(op.schedule);
  Verdict verdict = found == verdicts.end() ? Verdict() : found->second;
  for (const schema::Alternative &alternative : op.schedule->alternatives)
    if (!verdict.isPending && !alternative.isSpare &&
        !verdict.rejected.contains(&alternative))
      verdict.choices.push_back({&alternative, alternative.maxBatch});
  return verdict.choices;
}

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_VERDICT_H
