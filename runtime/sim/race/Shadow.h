//===- Shadow.h - The access history of a region of memory ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_RACE_SHADOW_H
#define COMMFUSE_RUNTIME_SIM_RACE_SHADOW_H

#include "sim/race/Access.h"
#include "sim/race/HistoryMemory.h"

#include <optional>

namespace commfuse::runtime::sim {

struct Conflict {
  enum Kind { Race, MissingAsyncFence, MissingAliasFence, StaleRead };

  Kind kind;
  Access earlier = {};
  uint64_t offset = 0;
};

class Shadow {
public:
  /// `asyncFence` is the fence that this memory needs before the async proxy.
  Shadow(uint64_t bytes, Guarantee asyncFence);

  /// Checks `access` against the history, given what its thread knows, and
  /// adds it.
  std::optional<Conflict> record(uint64_t offset, uint64_t bytes, Access access,
                                 const Clock &known);

  /// Restamps the in-flight access `issued` as done by `agent` at `tick`.
  void settle(uint64_t offset, uint64_t bytes, const Access &issued,
              Agent agent, Tick tick);

  void forget() { pages.assign(pages.size(), {}); }

private:
  static constexpr uint64_t kGranuleBytes = 16, kPageBytes = 4096;

  using History = std::vector<Access, HistoryAllocator<Access>>;

  /// Large copies touch whole pages, which then need just one history.
  struct Page {
    History whole;
    std::vector<History, HistoryAllocator<History>> granules;
  };

  /// Calls `fn(history, offset, byte mask)` until it returns false.
  template <typename Fn>
  void forEachHistory(uint64_t offset, uint64_t bytes, Fn &&fn);

  std::optional<Conflict> check(const History &history, const Access &access,
                                const Clock &known) const;
  void append(History &history, const Access &access, const Clock &known);

  std::vector<Page> pages;
  Guarantee asyncFence;
  unsigned evictions = 0;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_RACE_SHADOW_H
