//===- DeferredSteps.h - What is left of an async op ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_DEFERREDSTEPS_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_DEFERREDSTEPS_H

#include "core/PreparedAlternative.h"

namespace commfuse::runtime::cpu {

/// A CPU has one thread for all of its queues. An async op runs until it would
/// wait for a peer, and its other steps stay here until it is joined, or until
/// another op needs its group's buffers.
class DeferredSteps {
public:
  bool isEmpty() const { return steps.empty(); }
  bool holds(const Op &op) const { return !isEmpty() && owner == &op; }

  /// `step` must outlive this.
  void add(const PreparedStep &step, const OpCall &call, size_t operandCount) {
    owner = &call.op;
    batch = call.batch;
    steps.emplace_back(&step, operands.size());
    operands.insert(operands.end(), call.operands,
                    call.operands + operandCount);
  }

  void run() {
    for (auto [step, first] : steps)
      (*step)({*owner, batch, operands.data() + first});
    steps.clear();
    operands.clear();
  }

private:
  const Op *owner = nullptr;
  int64_t batch = 0;
  /// Each with the place of its first operand.
  std::vector<std::pair<const PreparedStep *, size_t>> steps;
  std::vector<uint64_t> operands;
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_DEFERREDSTEPS_H
