//===- Outcome.h - What the ranks hand back ---------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_OUTCOME_H
#define COMMFUSE_TOOLS_RUN_OUTCOME_H

#include "Inputs.h"
#include "TraceFile.h"

namespace commfuse::run {

/// Memory that the ranks fill, whether they are threads or forked processes.
class Outcome {
public:
  struct Notes {
    /// Of the slowest rank.
    double medianMicroseconds;
    int timedCalls;
    /// Rank 0's, from commfuseGetReport. Pages cost nothing until written.
    char report[16 << 20];
  };

  Outcome(const Options &options, const Entry &entry, const Inputs &inputs)
      : types(entry.results), inputs(inputs), calls(options.calls),
        ranks(entry.ranks), numberCalls(options.numberCalls) {
    Layout layout;
    for (int call = 0; call < calls; ++call)
      for (int rank = 0; rank < ranks; ++rank)
        for (const VaryingType &type : types)
          offsets.push_back(layout.add(type.bytes(inputs.batchOf(call))));
    results = Mapping::shareWithChildren(layout.size());
    if (!options.trace.empty())
      trace.emplace(ranks);
  }

  std::span<std::byte> result(int call, int rank, size_t index) const {
    size_t place = (size_t{1} * call * ranks + rank) * types.size() + index;
    return results.bytes().subspan(offsets[place],
                                   types[index].bytes(inputs.batchOf(call)));
  }

  /// All results, under keys like out0.1 or call3.out0.1.
  TensorMap tensors() const {
    TensorMap named;
    for (int call = 0; call < calls; ++call)
      for (int rank = 0; rank < ranks; ++rank)
        for (size_t index = 0; index < types.size(); ++index)
          named[concat(numberCalls ? concat("call", call, ".") : "", "out",
                       index, ".", rank)] = {
              types[index].at(inputs.batchOf(call)), result(call, rank, index)};
    return named;
  }

  /// Of the call that `--bench` repeats.
  int64_t timedBatch() const { return inputs.batchOf(0); }

  Notes &notes() const {
    return *reinterpret_cast<Notes *>(sharedNotes.data());
  }

  std::optional<TraceFile> trace;

private:
  std::vector<VaryingType> types;
  const Inputs &inputs;
  int calls, ranks;
  bool numberCalls;
  std::vector<size_t> offsets;
  Mapping results;
  Mapping sharedNotes = Mapping::shareWithChildren(sizeof(Notes));
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_OUTCOME_H
