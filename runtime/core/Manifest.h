//===- Manifest.h - What a program says about itself ------------*- C++ -*-===//
//
// The manifest of Schema.h, checked, and with what follows from it.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_CORE_MANIFEST_H
#define COMMFUSE_RUNTIME_CORE_MANIFEST_H

#include "core/GemmShape.h"
#include "core/Tables.h"
#include "core/VaryingType.h"

#include <memory>

#include "commfuse-rt/Schema.h"

namespace commfuse::runtime {

using Group = std::vector<int>;
using Groups = std::vector<Group>;

/// One rank's place in a list of groups.
struct Membership {
  Membership(const Groups &groups, int rank);

  int size() const { return members.size(); }
  /// Such as "rank 0 or rank 2".
  std::string describeOthers() const;

  Group members;
  int groupIndex = 0;
  int index = 0;
};

/// One place where a function runs a schedule.
struct Op {
  bool communicates() const { return !groups.empty(); }
  size_t groupSize() const { return groups.front().size(); }
  /// Such as "all_gather at mlp.mlir:3:8".
  std::string describe() const { return name + " at " + location; }

  int index = 0;
  std::string name, location;
  Groups groups;
  int64_t maxBatch = 1;
  bool isAsync = false;
  const schema::Schedule *schedule = nullptr;
  /// Zero unless the schedule has a trial.
  size_t scheduleHash = 0;

  /// The rest is for a schedule whose step is an exchange or an embedding.
  std::optional<ExchangeSpec> exchange;
  std::optional<EmbeddingsSpec> embeddings;
  size_t operandCount = 0;
};

/// The first step of `alternative` with that primitive, or null.
template <typename Primitive>
const Primitive *findStep(const schema::Alternative &alternative) {
  for (const schema::Step &step : alternative.steps)
    if (const auto *found = std::get_if<Primitive>(&step.primitive))
      return found;
  return nullptr;
}

struct FunctionSpec {
  std::string name, symbol;
  std::vector<VaryingType> arguments, results;
  int64_t maxBatch = 1;
  size_t scratchBytes = 0;
  /// For each argument, the result that may share its buffer.
  std::vector<std::optional<size_t>> updatedInto;
};

class OutdatedProgram : public Error {
public:
  using Error::Error;
};

struct Manifest : schema::Header {
  /// Throws unless `text` is a manifest that is consistent in itself.
  static Manifest parse(std::string_view text);

  bool forGpu() const { return device == schema::Device::Cuda; }
  /// Functions run one at a time, so they share one arena.
  size_t scratchBytes() const;

  std::vector<FunctionSpec> functions;
  /// The ops point into these.
  std::shared_ptr<const std::vector<schema::Schedule>> schedules;
  std::vector<Op> ops;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_MANIFEST_H
