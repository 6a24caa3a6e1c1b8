//===- Inputs.h - The arguments of every call on every rank -----*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_INPUTS_H
#define COMMFUSE_TOOLS_RUN_INPUTS_H

#include "Programs.h"
#include "Safetensors.h"

namespace commfuse::run {

class Inputs {
public:
  /// Throws unless the input file, if there is one, holds every argument with
  /// its type and holds nothing else.
  Inputs(const Options &options, const Entry &entry);

  int64_t batchOf(int call) const { return batches[call % batches.size()]; }

  /// The result may point into `space`.
  std::span<const std::byte> get(int call, int rank, size_t argument,
                                 std::vector<std::byte> &space) const;

private:
  const TensorMap::value_type *find(int call, int rank, size_t argument) const;
  /// Returns the call's batch.
  int64_t validateCall(const Options &options, const Entry &entry,
                       int call) const;
  void refuseUnknownKeys(const Options &options, int ranks) const;

  const std::vector<VaryingType> &types;
  std::vector<int64_t> batches;
  /// Set if the data is random.
  std::optional<uint64_t> seed;
  Mapping file;
  TensorMap tensors;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_INPUTS_H
