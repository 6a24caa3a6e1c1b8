//===- Accumulators.cpp - Guards the registers of wgmma -------------------===//

#include "sim/machine/Accumulators.h"

#include "sim/machine/Warp.h"

namespace commfuse::runtime::sim {

void Accumulators::noteFence(Reg registerCount) {
  states.resize(registerCount);
  ++fences;
}

void Accumulators::noteIssue(const Warp &warp, std::span<const Reg> regs,
                             uint64_t number) {
  for (Reg reg : regs) {
    if (!fences || states[reg].touched == fences)
      warp.fault(0, "missing wgmma.fence before this use of the accumulators");
    states[reg].operation = number;
  }
}

void Accumulators::checkRegisters(const Warp &warp, LaneMask lanes) {
  const Instruction &instruction = warp.instruction();
  if (instruction.role == Instruction::Accumulates)
    return;
  bool copies = instruction.role == Instruction::Copies;
  State result{.touched = copies ? 0 : fences};
  for (Reg reg : instruction.uses) {
    State &state = states[reg];
    if (copies) {
      result = {std::max(result.operation, state.operation),
                std::max(result.touched, state.touched)};
    } else if (state.operation > awaited) {
      warp.fault(firstLane(lanes),
                 "an accumulator is read before wgmma.wait_group covers it");
    } else if (state.operation) {
      state.touched = fences;
    }
  }
  for (Reg reg : instruction.defs)
    states[reg] = result;
}

} // namespace commfuse::runtime::sim
