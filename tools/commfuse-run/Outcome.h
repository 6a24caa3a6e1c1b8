//===- Outcome.h - What the ranks hand back ---------------------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_OUTCOME_H
#define COMMFUSE_TOOLS_RUN_OUTCOME_H

#include "Programs.h"
#include "Safetensors.h"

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

  Outcome(const Options &options, const Entry &entry)
      : types(entry.results), calls(options.calls),
        ranks(entry.info().rankCount), numberCalls(options.numberCalls) {
    for (const TensorType &type : types)
      offsets.push_back(layout.add(type.bytes()));
    results = Mapping::shareWithChildren(
        multiplySizes(layout.size(), size_t{1} * calls * ranks));
  }

  std::span<std::byte> result(int call, int rank, size_t index) const {
    size_t start = (size_t{1} * call * ranks + rank) * layout.size();
    return results.bytes().subspan(start + offsets[index],
                                   types[index].bytes());
  }

  /// All results, under keys like out0.1 or call3.out0.1.
  TensorMap tensors() const {
    TensorMap named;
    for (int call = 0; call < calls; ++call)
      for (int rank = 0; rank < ranks; ++rank)
        for (size_t index = 0; index < types.size(); ++index)
          named[concat(numberCalls ? concat("call", call, ".") : "", "out",
                       index, ".", rank)] = {types[index],
                                             result(call, rank, index)};
    return named;
  }

  Notes &notes() const {
    return *reinterpret_cast<Notes *>(sharedNotes.data());
  }

private:
  std::vector<TensorType> types;
  int calls, ranks;
  bool numberCalls;
  Layout layout;
  std::vector<size_t> offsets;
  Mapping results;
  Mapping sharedNotes = Mapping::shareWithChildren(sizeof(Notes));
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_OUTCOME_H
