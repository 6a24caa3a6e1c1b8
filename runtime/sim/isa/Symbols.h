//===- Symbols.h - What the names in a kernel stand for ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_ISA_SYMBOLS_H
#define COMMFUSE_RUNTIME_SIM_ISA_SYMBOLS_H

#include "sim/isa/Kernel.h"

namespace commfuse::runtime::sim {

struct Symbol {
  enum Kind { Register, Memory, Label };

  Kind kind = Register;
  Type type;
  Space space = Space::Generic;
  /// The register, the address within the space, or the label's number.
  uint64_t value = 0;
};

/// The nested scopes of one function.
class Symbols {
public:
  /// Resolves the names that the function does not declare.
  using Fallback = std::function<std::optional<Symbol>(const std::string &)>;

  Symbols(Kernel &kernel, Fallback fallback)
      : kernel(kernel), fallback(std::move(fallback)), scopes(1) {}

  void enterScope() { scopes.emplace_back(); }
  void leaveScope() { scopes.pop_back(); }

  void declare(const std::string &name, const Symbol &symbol) {
    scopes.back().symbols[name] = symbol;
  }
  void declareRegisters(const Variable &variable);
  /// Throws if the name is unknown.
  Symbol find(const std::string &name);

  Reg newRegister() { return kernel.registerCount++; }
  Reg constant(uint64_t value) { return intern(kernel.constants, value); }
  Reg special(SpecialRegister read) { return intern(kernel.specials, read); }

  /// The condition code's carry flag, which calls do not preserve.
  Reg carry() {
    if (!carryFlag)
      carryFlag = newRegister();
    return *carryFlag;
  }

  Kernel &kernel;

private:
  struct Names {
    std::map<std::string, Symbol> symbols;
    /// By stem. Their registers are made on first use.
    std::map<std::string, const Variable *> numbered;
  };

  template <typename Key>
  Reg intern(std::map<Key, Reg> &table, Key key) {
    auto [entry, added] = table.emplace(key, kernel.registerCount);
    kernel.registerCount += added;
    return entry->second;
  }

  Fallback fallback;
  std::vector<Names> scopes;
  std::optional<Reg> carryFlag;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_ISA_SYMBOLS_H
