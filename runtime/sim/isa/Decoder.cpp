//===- Decoder.cpp - Turns one statement into an action -------------------===//

#include "sim/isa/Decoder.h"

#include <algorithm>

namespace commfuse::runtime::sim {

Decoder::Decoder(const Statement &statement, Symbols &symbols)
    : symbols(symbols), statement(statement) {
  for (std::string_view rest = statement.name; !rest.empty();) {
    modifiers.push_back(rest.substr(0, rest.find('.')));
    rest.remove_prefix(std::min(modifiers.back().size() + 1, rest.size()));
  }
  opcode = modifiers.front();
  modifiers.erase(modifiers.begin());
  instruction.line = statement.line;
  instruction.opcode = statement.name;
  instruction.reachesCluster = std::ranges::count(modifiers, "shared::cluster");
  if (statement.guard)
    instruction.guard = predicate(*statement.guard);
}

Instruction Decoder::finish(Action action) {
  require(modifiers.empty());
  if (hasOperand())
    fail("'", statement.name, "' has too many operands");
  instruction.action = std::move(action);
  return std::move(instruction);
}

void Decoder::unsupported() const {
  fail("unsupported instruction '", statement.name, "'");
}

bool Decoder::take(std::string_view modifier) {
  auto found = std::ranges::find(modifiers, modifier);
  if (found == modifiers.end())
    return false;
  modifiers.erase(found);
  return true;
}

std::optional<unsigned> Decoder::takeAny(Names choices) {
  auto found = std::ranges::find_first_of(modifiers, choices);
  if (found == modifiers.end())
    return std::nullopt;
  unsigned position = std::ranges::find(choices, *found) - choices.begin();
  modifiers.erase(found);
  return position;
}

unsigned Decoder::takeOne(Names choices) {
  std::optional<unsigned> position = takeAny(choices);
  require(position.has_value());
  return *position;
}

std::optional<std::string_view> Decoder::takePrefixed(std::string_view prefix) {
  for (std::string_view modifier : modifiers)
    if (modifier.starts_with(prefix) && take(modifier))
      return modifier.substr(prefix.size());
  return std::nullopt;
}

std::optional<Type> Decoder::takeAnyType() {
  for (std::string_view modifier : modifiers)
    if (auto type = parseType(modifier); type && take(modifier))
      return type;
  return std::nullopt;
}

Type Decoder::takeType() {
  std::optional<Type> type = takeAnyType();
  require(type.has_value());
  return *type;
}

Space Decoder::takeSpace() {
  for (std::string_view modifier : modifiers)
    if (auto space = parseSpace(modifier); space && take(modifier))
      return *space;
  return Space::Generic;
}

const Operand &Decoder::peek(size_t ahead) const {
  if (!hasOperand(ahead))
    fail("'", statement.name, "' has too few operands");
  return statement.operands[nextOperand + ahead];
}

const Operand &Decoder::next() {
  const Operand &operand = peek();
  ++nextOperand;
  return operand;
}

Reg Decoder::source(const Operand &operand, Type type) {
  if (operand.kind == Operand::List && operand.elements.size() == 1)
    return source(operand.elements[0], type);
  if (operand.kind == Operand::Integer || operand.kind == Operand::Single ||
      operand.kind == Operand::Double)
    return symbols.constant(operand.literalAs(type));
  require(operand.kind == Operand::Name && !operand.negated);
  if (SpecialRegister read = findSpecialRegister(operand.name))
    return symbols.special(read);
  Symbol symbol = symbols.find(operand.name);
  if (symbol.kind == Symbol::Memory)
    return symbols.constant(symbol.value + operand.value);
  require(symbol.kind == Symbol::Register && !operand.value);
  return instruction.uses.emplace_back(symbol.value);
}

Reg Decoder::result(const Operand &operand) {
  if (operand.kind == Operand::List && operand.elements.size() == 1)
    return result(operand.elements[0]);
  require(operand.kind == Operand::Name);
  if (operand.name == "_")
    return instruction.defs.emplace_back(symbols.newRegister());
  Symbol symbol = symbols.find(operand.name);
  require(symbol.kind == Symbol::Register);
  return instruction.defs.emplace_back(symbol.value);
}

std::pair<Reg, Reg> Decoder::resultPair() {
  const Operand &operand = next();
  if (operand.kind == Operand::Pair)
    return {result(operand.elements[0]), result(operand.elements[1])};
  return {result(operand), result({.name = "_"})};
}

std::span<const Operand> Decoder::list(size_t count) {
  const Operand &operand = next();
  auto elements = operand.kind == Operand::List ? std::span(operand.elements)
                                                : std::span(&operand, 1);
  if (elements.size() != count)
    fail("'", statement.name, "' needs a list of ", count, " operands, not ",
         elements.size());
  return elements;
}

std::vector<Reg> Decoder::sources(Type type, size_t count) {
  std::vector<Reg> regs;
  for (const Operand &element : list(count))
    regs.push_back(source(element, type));
  return regs;
}

std::vector<Reg> Decoder::results(size_t count) {
  std::vector<Reg> regs;
  for (const Operand &element : list(count))
    regs.push_back(result(element));
  return regs;
}

Predicate Decoder::predicate(const Operand &operand) {
  Operand plain = operand;
  plain.negated = false;
  return {source(plain, kPred), operand.negated};
}

Address Decoder::address(const Operand &operand, Space space) {
  require(operand.kind == Operand::Address && !operand.elements.empty());
  const Operand &base = operand.elements[0];
  Address address{symbols.constant(0), base.value, ~uint64_t{0}, space};
  if (base.kind == Operand::Integer)
    return address;
  require(base.kind == Operand::Name);
  Symbol symbol = symbols.find(base.name);
  if (symbol.kind == Symbol::Register) {
    address.base = instruction.uses.emplace_back(symbol.value);
    address.mask = symbol.type.truncate(address.mask);
    return address;
  }
  require(symbol.kind == Symbol::Memory);
  address.offset += symbol.value;
  if (space == Space::Generic)
    address.space = symbol.space;
  return address;
}

uint64_t Decoder::literal() {
  const Operand &operand = next();
  require(operand.kind == Operand::Integer);
  return operand.value;
}

Action decodeAction(Decoder &decoder) {
  static const DecodeTable table = [] {
    DecodeTable all;
    for (auto add :
         {addArithmetic, addBitOperations, addComparisons, addConversions,
          addMoves, addLoadsAndStores, addAtomics, addSynchronization,
          addWarpExchanges, addAsyncCopies, addWarpMatrices,
          addWarpgroupInstructions, addMBarrierInstructions, addMultimem,
          addClusterInstructions})
      add(all);
    return all;
  }();
  auto found = table.find(decoder.base());
  decoder.require(found != table.end());
  return found->second(decoder);
}

} // namespace commfuse::runtime::sim
