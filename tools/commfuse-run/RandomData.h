//===- RandomData.h - The same random tensors on every machine --*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_RANDOMDATA_H
#define COMMFUSE_TOOLS_RUN_RANDOMDATA_H

#include "Support.h"

#include <random>

namespace commfuse::run {

/// Floats in [-1, 1) and integers in [-100, 100]. The standard fixes the
/// engine's numbers but not a distribution's, so none is used.
inline void fillRandomly(ElementType type, std::seed_seq &seed,
                         std::span<std::byte> bytes) {
  std::mt19937 engine(seed);
  withElementType(type, [&]<typename T>(T) {
    for (T &element : std::span(reinterpret_cast<T *>(bytes.data()),
                                bytes.size() / sizeof(T))) {
      if constexpr (std::is_integral_v<T>)
        element = static_cast<int>(engine() % 201) - 100;
      else
        element =
            static_cast<T>(static_cast<int>(engine() >> 8) * 0x1p-23f - 1);
    }
  });
}

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_RANDOMDATA_H
