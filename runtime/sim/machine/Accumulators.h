//===- Accumulators.h - Guards the registers of wgmma -----------*- C++ -*-===//
//
// Accumulators belong to wgmma from its issue until a wait, and return to it
// only through wgmma.fence. A mov does not count as a use: compilers emit many
// that the assembler removes, so it hands the state on to its target.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_ACCUMULATORS_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_ACCUMULATORS_H

#include "sim/isa/Kernel.h"

#include <span>

namespace commfuse::runtime::sim {

class Accumulators {
public:
  void noteFence(Reg registerCount);
  /// The warp's operation `number`, counted from 1, accumulates in `regs`.
  void noteIssue(const Warp &warp, std::span<const Reg> regs, uint64_t number);
  void noteAwaited(uint64_t count) { awaited = count; }

  /// Call before every instruction.
  void check(const Warp &warp, LaneMask lanes) {
    if (fences)
      checkRegisters(warp, lanes);
  }

private:
  struct State {
    /// The last operation that wrote it.
    uint64_t operation = 0;
    /// How many fences came before its last use by anything else.
    uint64_t touched = 0;
  };

  void checkRegisters(const Warp &warp, LaneMask lanes);

  std::vector<State> states;
  uint64_t fences = 0, awaited = 0;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_ACCUMULATORS_H
