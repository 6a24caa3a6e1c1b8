//===- PreparedAlternative.cpp - Runs the steps of a schedule -------------===//

#include "core/PreparedAlternative.h"

namespace commfuse::runtime {

void PreparedAlternative::run(const OpCall &call, abi::Frame frame) const {
  struct Run {
    const std::vector<PreparedStep> &steps;
    const OpCall &call;
    /// Exceptions cannot pass through generated code, so they wait here.
    std::exception_ptr error;
  } state{steps, call};

  auto runStep = [](void *context, int32_t step,
                    const uint64_t *operands) -> uint64_t {
    Run &run = *static_cast<Run *>(context);
    if (run.error)
      return 0;
    try {
      if (static_cast<size_t>(step) >= run.steps.size())
        fail(run.call.op.describe(), " asks for step ", step,
             ", which its manifest lacks");
      return run.steps[step]({run.call.op, run.call.batch, operands});
    } catch (...) {
      run.error = std::current_exception();
      return 0;
    }
  };
  frame.batch = call.batch;
  function(runStep, &state, call.operands, &frame);
  if (state.error)
    std::rethrow_exception(state.error);
}

} // namespace commfuse::runtime
