//===- TensorType.h - The element type and shape of a tensor ----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_TENSORTYPE_H
#define COMMFUSE_RUNTIME_CORE_TENSORTYPE_H

#include "commfuse-rt/Runtime.h"
#include "core/ElementType.h"
#include "core/Sizes.h"

#include <string>
#include <vector>

namespace commfuse::runtime {

struct TensorType {
  ElementType element = ElementType::F32;
  std::vector<int64_t> shape;

  static TensorType of(const CommfuseTensor &tensor) {
    return {static_cast<ElementType>(tensor.type),
            {tensor.shape, tensor.shape + tensor.dimensionCount}};
  }

  /// The result points into this object.
  CommfuseTensor at(void *data) const {
    return {data, static_cast<CommfuseType>(element),
            static_cast<int32_t>(shape.size()), shape.data()};
  }

  size_t bytes() const {
    size_t total = sizeOf(element);
    for (int64_t extent : shape)
      total = multiplySizes(total, extent);
    return total;
  }

  /// As in MLIR: 4x8xbf16.
  std::string str() const {
    std::string text;
    for (int64_t extent : shape)
      text += std::to_string(extent) + "x";
    return text.append(nameOf(element));
  }

  bool operator==(const TensorType &) const = default;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_TENSORTYPE_H
