//===- Schedule.h - The choices that a seed makes ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_SCHEDULE_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_SCHEDULE_H

#include <cstddef>
#include <cstdint>
#include <random>

namespace commfuse::runtime::sim {

enum class Step {
  Blocked, ///< Nothing could be done.
  Ran,
  Yielded ///< Ran, but seems to wait for somebody else.
};

class Schedule {
public:
  explicit Schedule(uint64_t seed)
      : engine(seed), style(kStyles[seed % std::size(kStyles)]) {}

  /// How many instructions a warp runs before the next choice.
  unsigned quantum() const { return style.quantum; }

  size_t below(size_t bound) { return engine() % bound; }
  bool wantsSwitch() {
    return style.switchOneIn && below(style.switchOneIn) == 0;
  }

  /// Lets one of `count` candidates take a step, preferring `current`.
  template <typename Fn>
  Step stepOne(size_t &current, size_t count, Fn &&step) {
    if (current < count && !wantsSwitch())
      if (Step result = step(current); result != Step::Blocked)
        return keep(current, result);
    size_t start = count ? below(count) : 0;
    for (size_t i = 0; i < count; ++i) {
      current = (start + i) % count;
      if (Step result = step(current); result != Step::Blocked)
        return keep(current, result);
    }
    return Step::Blocked;
  }

  static constexpr size_t kNobody = ~size_t{0};

private:
  struct Style {
    unsigned quantum;
    /// 0: whoever runs goes on until it blocks.
    unsigned switchOneIn;
  };
  static constexpr Style kStyles[] = {{1024, 0}, {256, 16}, {1024, 0}, {24, 2}};

  static Step keep(size_t &current, Step result) {
    if (result == Step::Yielded)
      current = kNobody;
    return result;
  }

  std::mt19937_64 engine;
  Style style;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_SCHEDULE_H
