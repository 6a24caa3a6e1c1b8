//===- World.h - The state that all simulated work shares -------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_WORLD_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_WORLD_H

#include "sim/Simulator.h"
#include "sim/machine/Counters.h"
#include "sim/machine/Schedule.h"
#include "sim/ptx/Syntax.h"

namespace commfuse::runtime::sim {

/// A kernel launch or a copy, as reports name it.
struct Origin {
  std::string name;
  Dim3 grid = {}, block = {};

  auto operator<=>(const Origin &) const = default;
};

class World {
public:
  explicit World(const Options &options)
      : options(options), schedule(options.seed) {}

  uint32_t intern(const Origin &origin);
  Counters &countersOf(const std::string &name, int gpu);

  /// Kernel, PTX line, rank, block and thread.
  std::string identify(const Access &access) const;

  /// Throws if `access` races with an earlier one or lacks a proxy fence.
  void track(const Place &place, uint64_t bytes, const Access &access,
             const Clock &known);

  /// Notes something that could end another thread's wait.
  void noteProgress() {
    fruitlessWork = 0;
    ++progress;
  }

  const Options options;
  Schedule schedule;
  GlobalMemory memory;
  Ticker ticker;
  CounterTable counters;
  /// The value of %globaltimer.
  uint64_t nanoseconds = 1'000'000'000;
  /// Grows while kernels run to no visible effect.
  uint64_t fruitlessWork = 0;
  /// Counts those effects. Copies are not among them, or a host that polls a
  /// stuck machine with copies would keep its timer still.
  uint64_t progress = 0;

private:
  std::map<Origin, uint32_t> originIds;
  std::vector<const Origin *> origins;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_WORLD_H
