//===- Symbols.cpp - What the names in a kernel stand for -----------------===//

#include "sim/isa/Symbols.h"

#include "core/Error.h"

namespace commfuse::runtime::sim {

void Symbols::declareRegisters(const Variable &variable) {
  if (variable.numbered)
    scopes.back().numbered[variable.name] = &variable;
  else
    declare(variable.name, {.type = variable.type, .value = newRegister()});
}

Symbol Symbols::find(const std::string &name) {
  size_t stemLength = name.find_last_not_of("0123456789") + 1;
  uint64_t number = std::strtoull(name.c_str() + stemLength, nullptr, 10);
  for (size_t depth = scopes.size(); depth > 0; --depth) {
    Names &scope = scopes[depth - 1];
    if (auto found = scope.symbols.find(name); found != scope.symbols.end())
      return found->second;
    auto stem = scope.numbered.find(name.substr(0, stemLength));
    if (stem != scope.numbered.end() && stemLength < name.size() &&
        number < stem->second->numbered)
      return scope.symbols[name] = {.type = stem->second->type,
                                    .value = newRegister()};
  }
  if (auto symbol = fallback(name))
    return *symbol;
  fail("'", name, "' is undeclared or not simulated");
}

} // namespace commfuse::runtime::sim
