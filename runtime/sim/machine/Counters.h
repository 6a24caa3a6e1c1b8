//===- Counters.h - What a profiler would count -----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_COUNTERS_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_COUNTERS_H

#include "sim/machine/Memory.h"

namespace commfuse::runtime::sim {

/// The totals of one kernel, or of the copy engines, on one GPU.
struct Counters {
  /// A transfer of consecutive bytes that does not go through the lanes.
  void countTransfer(const Place &place, uint64_t bytes, Effect effect);
  /// One instruction of a warp, in which each lane moves `bytes`. Returns its
  /// bank conflicts.
  unsigned countRequest(const Places &places, LaneMask lanes, unsigned bytes,
                        Effect effect);

  int gpu = 0;
  uint64_t launches = 0;
  uint64_t warpInstructions = 0;
  uint64_t loadBytes = 0, loadSectors = 0;
  uint64_t storeBytes = 0, storeSectors = 0;
  uint64_t sharedWavefronts = 0;
  /// By PTX line and opcode.
  std::map<std::pair<unsigned, std::string>, uint64_t> bankConflicts;
  /// By source GPU and destination GPU.
  std::map<std::pair<int, int>, uint64_t> linkBytes;

private:
  void countBytes(const Place &place, uint64_t bytes, Effect effect);
  unsigned countBanks(const Places &places, LaneMask lanes, unsigned bytes);
};

/// By kernel name and GPU.
using CounterTable = std::map<std::pair<std::string, int>, Counters>;

std::string toJson(const CounterTable &table);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_COUNTERS_H
