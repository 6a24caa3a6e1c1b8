//===- Syntax.cpp - A PTX module as written -------------------------------===//

#include "sim/ptx/Syntax.h"

#include "core/Error.h"

#include <bit>

namespace commfuse::runtime::sim {

uint64_t Operand::literalAs(Type type) const {
  if (kind == Double && type == kF32)
    return std::bit_cast<uint32_t>(float(std::bit_cast<double>(value)));
  if (kind == Single && type == kF64)
    return std::bit_cast<uint64_t>(
        double{std::bit_cast<float>(uint32_t(value))});
  return type == kPred ? value != 0 : value;
}

std::string toString(const Dim3 &dims) {
  return concat("(", dims[0], ",", dims[1], ",", dims[2], ")");
}

} // namespace commfuse::runtime::sim
