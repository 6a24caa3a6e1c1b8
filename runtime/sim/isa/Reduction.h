//===- Reduction.h - The operators of reductions ----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_ISA_REDUCTION_H
#define COMMFUSE_RUNTIME_SIM_ISA_REDUCTION_H

#include "sim/ptx/Type.h"

namespace commfuse::runtime::sim {

class Decoder;

struct Combiner {
  enum Kind { Add, Min, Max, And, Or, Xor, Increment, Decrement, Exchange };

  Kind kind = Add;
  Type type;

  /// Takes the operator and the type.
  static Combiner take(Decoder &decoder);
  uint64_t operator()(uint64_t old, uint64_t operand) const;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_ISA_REDUCTION_H
