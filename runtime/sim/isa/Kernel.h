//===- Kernel.h - A kernel, decoded for execution ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_ISA_KERNEL_H
#define COMMFUSE_RUNTIME_SIM_ISA_KERNEL_H

#include "sim/Lanes.h"
#include "sim/ptx/Syntax.h"

#include <functional>
#include <map>
#include <memory>

namespace commfuse::runtime::sim {

class Warp;

/// An index into a warp's registers. Literals, addresses of variables and
/// special registers are registers too, set when the warp starts.
using Reg = uint32_t;

struct Predicate {
  Reg reg = 0;
  bool negated = false;
};

using Action = std::function<void(Warp &, LaneMask)>;

struct Instruction {
  enum Flow : uint8_t { Next, Branch, Exit };

  /// As far as the accumulators of wgmma are concerned.
  enum Role : uint8_t { Computes, Copies, Accumulates };

  /// Null for a branch or an exit.
  Action action;
  Flow flow = Next;
  Role role = Computes;
  uint32_t target = 0;
  std::optional<Predicate> guard;
  /// The lanes that must all have arrived before the action runs.
  std::optional<Reg> members;
  /// Whether members may arrive at other instructions of the same opcode.
  bool meetsAnywhere = false;
  /// Whether it names .shared::cluster.
  bool reachesCluster = false;
  std::vector<Reg> defs, uses;
  unsigned line = 0;
  std::string opcode;
};

using SpecialRegister = uint64_t (*)(const Warp &, unsigned lane);

/// Null if there is none of that name.
SpecialRegister findSpecialRegister(std::string_view name);

/// Calls are inlined, so a kernel is one flat list of instructions.
struct Kernel {
  struct Parameter {
    uint64_t offset, bytes;
  };

  std::string name, target;
  LaunchBounds bounds;
  std::vector<Parameter> parameters;
  uint64_t parameterBytes = 0;
  uint64_t localBytes = 0;
  /// Dynamic shared memory begins where this ends.
  uint64_t staticSharedBytes = 0;
  /// The most that any setmaxnreg asks for; 0 if none takes effect.
  unsigned mostRegisters = 0;

  std::vector<Instruction> code;
  Reg registerCount = 0;
  std::map<uint64_t, Reg> constants;
  std::map<SpecialRegister, Reg> specials;
};

/// The addresses of a module's .global and .const variables.
using GlobalAddresses = std::map<std::string, uint64_t>;

/// Throws an error that names any instruction that is not simulated.
std::shared_ptr<const Kernel> buildKernel(const ModuleSyntax &module,
                                          const FunctionSyntax &entry,
                                          const GlobalAddresses &globals);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_ISA_KERNEL_H
