//===- Operands.h - Read an op's operands in order --------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_OPERANDS_H
#define COMMFUSE_RUNTIME_CORE_OPERANDS_H

#include "core/GemmShape.h"

namespace commfuse::runtime {

/// An address in the memory of a rank's device.
using Address = uint64_t;

template <typename T = std::byte>
T *toPointer(Address address) {
  return reinterpret_cast<T *>(address);
}

inline Address toAddress(const void *pointer) {
  return reinterpret_cast<Address>(pointer);
}

struct GemmOperands {
  Address lhs, weight, bias, result;
};

class Operands {
public:
  explicit Operands(const uint64_t *words) : words(words) {}

  Address take() { return *words++; }

  /// Takes the weight, the bias if `shape` has one, and the result.
  GemmOperands takeGemm(Address lhs, const GemmShape &shape) {
    return {lhs, take(), shape.hasBias ? take() : 0, take()};
  }

  const uint64_t *rest() const { return words; }

private:
  const uint64_t *words;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_OPERANDS_H
