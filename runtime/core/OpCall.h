//===- OpCall.h - An op as one call runs it ---------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_OPCALL_H
#define COMMFUSE_RUNTIME_CORE_OPCALL_H

#include "core/Manifest.h"
#include "core/Operands.h"

namespace commfuse::runtime {

/// Gives the op's sizes at the call's batch, and its operands in order.
class OpCall {
public:
  OpCall(const Op &op, int64_t batch, const uint64_t *operands)
      : op(op), batch(op.maxBatch == 1 ? 1 : batch), operands(operands) {}

  /// `largest` is one of the op's sizes that vary.
  size_t scale(size_t largest) const { return largest / op.maxBatch * batch; }
  size_t chunkElements() const { return scale(op.chunkElements); }
  size_t chunkBytes() const { return scale(op.chunkBytes()); }
  size_t inputBytes() const { return scale(op.inputBytes()); }

  size_t runBytes(Run run) const {
    if (run.elements == 0)
      return chunkBytes();
    return (run.varies ? scale(run.elements) : run.elements) * sizeOf(op.type);
  }

  GemmShape scale(GemmShape largest) const {
    largest.m = scale(largest.m);
    return largest;
  }

  Address peek(size_t ahead = 0) const { return operands[ahead]; }
  Address take() { return *operands++; }

  /// Takes the weight, the bias if `shape` has one, and the result.
  GemmOperands takeGemm(Address lhs, const GemmShape &shape) {
    return {lhs, take(), shape.hasBias ? take() : 0, take()};
  }

  /// Takes all operands of a sum of GEMMs, and returns the op's result. The
  /// products are for `visit(shape, operands)` to add up in `sum`.
  template <typename Visit>
  Address takeTerms(Address sum, Visit visit) {
    for (const GemmShape &shape : op.gemms)
      visit(scale(shape),
            GemmOperands{take(), take(), shape.hasBias ? take() : 0, sum});
    return take();
  }

  /// Where an all-reduce leaves the sum of a part.
  Address sumOf(size_t part) const {
    return peek(op.hasNorm ? 3 : op.parts.size() + part);
  }

  const Op &op;
  const int64_t batch;

private:
  const uint64_t *operands;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_OPCALL_H
