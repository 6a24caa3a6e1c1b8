//===- Participant.cpp - A rank's way to meet the others ------------------===//

#include "Participant.h"

#include <algorithm>

namespace commfuse::run {

double Participant::maximum(double own) {
  std::vector<double> all(ranks);
  allGather(&own, all.data(), sizeof(own));
  return std::ranges::max(all);
}

void Participant::addTo(CommfuseRankOptions &options) {
  options.rank = rank;
  options.allGatherContext = this;
  options.allGather = [](void *self, const void *own, void *all,
                         size_t bytes) -> int32_t {
    try {
      static_cast<Participant *>(self)->allGather(own, all, bytes);
      return 0;
    } catch (const Error &) {
      return 1;
    }
  };
}

} // namespace commfuse::run
