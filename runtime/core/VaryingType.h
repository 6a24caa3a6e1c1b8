//===- VaryingType.h - A tensor type that follows the batch -----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_VARYINGTYPE_H
#define COMMFUSE_RUNTIME_CORE_VARYINGTYPE_H

#include "core/TensorType.h"

#include <optional>

namespace commfuse::runtime {

/// The type of an argument or result, for every batch of its function.
struct VaryingType {
  static constexpr int kFixed = -1;

  bool varies() const { return batchDim != kFixed; }

  int64_t extent(int dimension, int64_t batch) const {
    int64_t most = largest.shape[dimension];
    return dimension == batchDim ? most / maxBatch * batch : most;
  }

  size_t bytes(int64_t batch) const {
    return varies() ? largest.bytes() / maxBatch * batch : largest.bytes();
  }

  TensorType at(int64_t batch) const {
    TensorType type = largest;
    if (varies())
      type.shape[batchDim] = extent(batchDim, batch);
    return type;
  }

  bool matches(const CommfuseTensor &tensor, int64_t batch) const {
    if (!hasElementAndRank(tensor))
      return false;
    for (int dimension = 0; dimension < tensor.dimensionCount; ++dimension)
      if (tensor.shape[dimension] != extent(dimension, batch))
        return false;
    return true;
  }

  /// The batch at which `tensor` has this type, which must vary.
  std::optional<int64_t> findBatch(const CommfuseTensor &tensor) const {
    if (!hasElementAndRank(tensor))
      return std::nullopt;
    int64_t batch = tensor.shape[batchDim] / extent(batchDim, 1);
    if (batch < 1 || batch > maxBatch || !matches(tensor, batch))
      return std::nullopt;
    return batch;
  }

  /// Such as "4x8xf32", or "(4b)x8xf32 for a batch b from 1 to 16".
  std::string str() const {
    std::string text;
    for (int dimension = 0; dimension < std::ssize(largest.shape);
         ++dimension) {
      int64_t step = extent(dimension, 1);
      text += dimension != batchDim ? concat(step, "x")
              : step == 1           ? "(b)x"
                                    : concat("(", step, "b)x");
    }
    text += nameOf(largest.element);
    return varies() ? concat(text, " for a batch b from 1 to ", maxBatch)
                    : text;
  }

  bool operator==(const VaryingType &) const = default;

  TensorType largest;
  int batchDim = kFixed;
  int64_t maxBatch = 1;

private:
  bool hasElementAndRank(const CommfuseTensor &tensor) const {
    return tensor.type == static_cast<CommfuseType>(largest.element) &&
           tensor.dimensionCount == std::ssize(largest.shape) &&
           (tensor.shape || largest.shape.empty());
  }
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_VARYINGTYPE_H
