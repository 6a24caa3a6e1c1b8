//===- PreparedAlternative.h - Runs the steps of a schedule -----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_PREPAREDALTERNATIVE_H
#define COMMFUSE_RUNTIME_CORE_PREPAREDALTERNATIVE_H

#include "core/OpCall.h"

#include <functional>
#include <utility>

namespace commfuse::runtime {

/// Carries out, or enqueues, one step. Returns its value, if it has one.
using PreparedStep = std::function<uint64_t(const OpCall &)>;

/// For a step that has no value.
template <typename Work>
PreparedStep withoutValue(Work work) {
  return [work = std::move(work)](const OpCall &call) mutable -> uint64_t {
    work(call);
    return 0;
  };
}

/// Lets std::visit take a lambda for each primitive.
template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

/// One op's way through one alternative.
class PreparedAlternative {
public:
  PreparedAlternative(const schema::Alternative &spec,
                      abi::ScheduleFunction function)
      : spec(&spec), maxBatch(spec.maxBatch), function(function) {}

  void add(PreparedStep step) { steps.push_back(std::move(step)); }
  /// `frame` gets its batch from the call.
  void run(const OpCall &call, abi::Frame frame) const;

  const schema::Alternative *spec;
  /// Tuning may lower it.
  size_t maxBatch;

private:
  abi::ScheduleFunction function;
  std::vector<PreparedStep> steps;
};

/// The first that has the call's batch.
template <typename Alternative>
Alternative &selectByBatch(std::vector<Alternative> &alternatives,
                           const OpCall &call) {
  for (Alternative &alternative : alternatives)
    if (std::cmp_less_equal(call.batch, alternative.maxBatch))
      return alternative;
  fail(call.op.describe(), " has no alternative for a batch of ", call.batch);
}

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_PREPAREDALTERNATIVE_H
