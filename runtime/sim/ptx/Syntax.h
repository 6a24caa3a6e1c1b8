//===- Syntax.h - A PTX module as written -----------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_PTX_SYNTAX_H
#define COMMFUSE_RUNTIME_SIM_PTX_SYNTAX_H

#include "sim/ptx/Type.h"

#include <array>
#include <string>
#include <vector>

namespace commfuse::runtime::sim {

struct Operand {
  enum Kind {
    Name,    ///< `name+value`, or `!name`
    Integer, ///< `value`
    Single,  ///< `value` holds the bits of an f32
    Double,  ///< `value` holds the bits of an f64
    List,    ///< `{a, b}` or `(a, b)`
    Address, ///< `[base]` or `[base, {coordinates}]`
    Pair     ///< `a|b`
  };

  Kind kind = Name;
  std::string name;
  uint64_t value = 0;
  bool negated = false;
  std::vector<Operand> elements;

  /// The bits of a literal that is used as a `type`.
  uint64_t literalAs(Type type) const;
};

struct Variable {
  std::string name;
  Space space = Space::Register;
  Type type;
  /// 0 for an array of unstated size.
  uint64_t elements = 1;
  uint64_t alignment = 1;
  /// `%r<10>`: the name is the stem of numbered registers.
  std::optional<uint64_t> numbered;
  std::vector<Operand> initializer;

  uint64_t bytes() const { return elements * type.bytes(); }
};

struct Statement {
  enum Kind { Operation, Label, BranchTargets, Declaration, Nested };

  Kind kind = Operation;
  unsigned line = 0;
  /// The opcode with its modifiers, or the label.
  std::string name;
  std::optional<Operand> guard;
  std::vector<Operand> operands;
  std::vector<Variable> variables;
  std::vector<Statement> body;
};

using Dim3 = std::array<unsigned, 3>;

constexpr uint64_t volumeOf(const Dim3 &dims) {
  return uint64_t{dims[0]} * dims[1] * dims[2];
}

/// The position of element `index`, x varying fastest.
constexpr Dim3 positionIn(const Dim3 &dims, unsigned index) {
  return {index % dims[0], index / dims[0] % dims[1],
          index / dims[0] / dims[1]};
}

std::string toString(const Dim3 &dims);

struct LaunchBounds {
  std::optional<Dim3> maxThreads, requiredThreads;
  Dim3 cluster = {1, 1, 1};
  unsigned minBlocks = 0;
  unsigned maxRegisters = 0;

  std::optional<Dim3> threads() const {
    return requiredThreads ? requiredThreads : maxThreads;
  }
};

struct FunctionSyntax {
  std::string name;
  bool isEntry = false;
  std::vector<Variable> results, parameters;
  LaunchBounds bounds;
  std::vector<Statement> body;
};

struct ModuleSyntax {
  std::string target;
  std::vector<Variable> variables;
  std::vector<FunctionSyntax> functions;
};

/// Throws an error that gives the line.
ModuleSyntax parsePtx(std::string_view text);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_PTX_SYNTAX_H
