//===- KernelBuilder.cpp - Lays out memory and flattens control flow ------===//

#include "sim/isa/Decoder.h"

#include <algorithm>

namespace commfuse::runtime::sim {
namespace {

constexpr uint64_t kMaxParameterBytes = 32764;
constexpr uint64_t kMaxLocalBytes = 512 * 1024;
constexpr size_t kMaxInstructions = 1 << 22;

/// An error that already names its line.
struct LocatedError : Error {
  using Error::Error;
};

uint64_t allocate(uint64_t &used, const Variable &variable) {
  uint64_t offset =
      (used + variable.alignment - 1) / variable.alignment * variable.alignment;
  used = offset + variable.bytes();
  return offset;
}

class KernelBuilder {
public:
  /// Dynamic shared memory is placed after `staticSharedBytes`.
  KernelBuilder(const ModuleSyntax &module, const GlobalAddresses &globals,
                uint64_t staticSharedBytes)
      : dynamicStart(staticSharedBytes), module(module), globals(globals) {}

  Kernel build(const FunctionSyntax &entry) {
    kernel.name = entry.name;
    kernel.target = module.target;
    kernel.bounds = entry.bounds;
    Symbols symbols = makeSymbols();
    for (const Variable &parameter : entry.parameters) {
      uint64_t offset = allocate(kernel.parameterBytes, parameter);
      kernel.parameters.push_back({offset, parameter.bytes()});
      symbols.declare(parameter.name, {Symbol::Memory, parameter.type,
                                       Space::Param, kParamWindow + offset});
    }
    emitBody(entry.body, symbols);
    kernel.code.push_back({.flow = Instruction::Exit, .opcode = "ret"});
    for (Instruction &instruction : kernel.code)
      if (instruction.flow == Instruction::Branch)
        instruction.target = labels[instruction.target];
    if (kernel.parameterBytes > kMaxParameterBytes ||
        kernel.localBytes > kMaxLocalBytes)
      fail("kernel '", entry.name,
           "' has too many bytes of parameters or of local memory");
    return std::move(kernel);
  }

  uint64_t dynamicStart;
  bool usesDynamicShared = false;

private:
  struct Call {
    const FunctionSyntax *callee;
    uint32_t returnLabel;
  };

  Symbols makeSymbols() {
    return {kernel, [this](const std::string &name) -> std::optional<Symbol> {
              auto variable =
                  std::ranges::find(module.variables, name, &Variable::name);
              if (variable == module.variables.end())
                return std::nullopt;
              return place(*variable);
            }};
  }

  Symbol place(const Variable &variable) {
    Symbol symbol{Symbol::Memory, variable.type, variable.space};
    if (variable.space == Space::Shared)
      symbol.value = kReservedSharedBytes + placeShared(variable);
    else if (variable.space == Space::Local)
      symbol.value = allocate(kernel.localBytes, variable);
    else if (variable.space == Space::Param)
      symbol.value = kLocalWindow + allocate(kernel.localBytes, variable);
    else if (globals.contains(variable.name))
      symbol.value = globals.at(variable.name);
    else
      fail("'", variable.name, "' must be declared outside the function");
    return symbol;
  }

  uint64_t placeShared(const Variable &variable) {
    if (!variable.elements) {
      usesDynamicShared = true;
      return allocate(dynamicStart, variable);
    }
    if (!sharedOffsets.contains(&variable))
      sharedOffsets[&variable] = allocate(kernel.staticSharedBytes, variable);
    return sharedOffsets[&variable];
  }

  uint32_t newLabel() {
    labels.push_back(0);
    return labels.size() - 1;
  }

  void emitBody(const std::vector<Statement> &body, Symbols &symbols) {
    symbols.enterScope();
    for (const Statement &statement : body)
      if (statement.kind == Statement::Label)
        symbols.declare(statement.name,
                        {.kind = Symbol::Label, .value = newLabel()});
    for (const Statement &statement : body) {
      try {
        emit(statement, symbols);
      } catch (const LocatedError &) {
        throw;
      } catch (const Error &error) {
        throw LocatedError(concat("PTX line ", statement.line, ", kernel '",
                                  kernel.name, "': ", error.what()));
      }
    }
    symbols.leaveScope();
  }

  void emit(const Statement &statement, Symbols &symbols) {
    switch (statement.kind) {
    case Statement::Nested:
      return emitBody(statement.body, symbols);
    case Statement::Label:
      labels[symbols.find(statement.name).value] = kernel.code.size();
      return;
    case Statement::BranchTargets:
      branchTargets[statement.name] = &statement;
      return;
    case Statement::Declaration:
      for (const Variable &variable : statement.variables) {
        if (variable.space == Space::Register)
          symbols.declareRegisters(variable);
        else
          symbols.declare(variable.name, place(variable));
      }
      return;
    case Statement::Operation:
      Decoder decoder(statement, symbols);
      return emitOperation(decoder);
    }
  }

  void emitOperation(Decoder &decoder) {
    if (kernel.code.size() > kMaxInstructions)
      fail("the kernel is too long once its calls are inlined");
    std::string_view base = decoder.base();
    if (base == "brx")
      return emitIndexedBranch(decoder);
    if (base != "bra" && base != "call" && base != "ret" && base != "exit")
      return kernel.code.push_back(decoder.finish(decodeAction(decoder)));

    decoder.take("uni");
    if (base == "call")
      return emitCall(decoder);
    Instruction &instruction = decoder.instruction;
    instruction.flow = Instruction::Branch;
    if (base == "bra") {
      instruction.target = findLabel(decoder, decoder.next());
    } else if (base == "ret" && !calls.empty()) {
      instruction.target = calls.back().returnLabel;
    } else {
      instruction.flow = Instruction::Exit;
    }
    kernel.code.push_back(decoder.finish(nullptr));
  }

  static uint32_t findLabel(Decoder &decoder, const Operand &operand) {
    Symbol label = decoder.symbols.find(operand.name);
    decoder.require(label.kind == Symbol::Label);
    return label.value;
  }

  /// One instruction sets a predicate for each target, and branches follow.
  void emitIndexedBranch(Decoder &decoder) {
    decoder.take("uni");
    decoder.require(decoder.take("idx") && !decoder.instruction.guard);
    Reg index = decoder.source(kU32);
    auto list = branchTargets.find(decoder.next().name);
    decoder.require(list != branchTargets.end());
    std::vector<Instruction> branches;
    std::vector<Reg> chosen;
    for (const Operand &target : list->second->operands) {
      chosen.push_back(decoder.result({.name = "_"}));
      branches.push_back({.flow = Instruction::Branch,
                          .target = findLabel(decoder, target),
                          .guard = Predicate{chosen.back()},
                          .line = decoder.instruction.line,
                          .opcode = decoder.instruction.opcode});
    }
    kernel.code.push_back(decoder.finish([=](Warp &warp, LaneMask lanes) {
      forEachLane(lanes, [&](unsigned lane) {
        uint32_t choice = warp[index][lane];
        if (choice >= chosen.size())
          warp.fault(lane, "there is no branch target ", choice);
        for (size_t i = 0; i < chosen.size(); ++i)
          warp[chosen[i]][lane] = i == choice;
      });
    }));
    std::ranges::move(branches, std::back_inserter(kernel.code));
  }

  /// The callee's parameters become other names for the caller's.
  static void bind(Decoder &decoder, const Operand &actuals,
                   const std::vector<Variable> &formals, Symbols &inner) {
    if (actuals.elements.size() != formals.size())
      fail("the call does not match the function's parameters");
    for (size_t i = 0; i < formals.size(); ++i) {
      Symbol actual = decoder.symbols.find(actuals.elements[i].name);
      decoder.require(actual.space == Space::Param &&
                      formals[i].space == Space::Param);
      inner.declare(formals[i].name, actual);
    }
  }

  void emitCall(Decoder &decoder) {
    Operand results =
        decoder.peek().kind == Operand::List ? decoder.next() : Operand();
    const std::string &name = decoder.next().name;
    auto callee =
        std::ranges::find(module.functions, name, &FunctionSyntax::name);
    if (callee == module.functions.end())
      fail("the module does not define the function '", name, "'");
    if (std::ranges::count(calls, &*callee, &Call::callee))
      fail("recursion through '", name, "' is not simulated");
    Symbols inner = makeSymbols();
    bind(decoder, results, callee->results, inner);
    bind(decoder, decoder.hasOperand() ? decoder.next() : Operand(),
         callee->parameters, inner);

    calls.push_back({&*callee, newLabel()});
    Instruction skip = decoder.finish(nullptr);
    if (skip.guard) {
      skip.guard->negated ^= true;
      skip.flow = Instruction::Branch;
      skip.target = calls.back().returnLabel;
      kernel.code.push_back(std::move(skip));
    }
    emitBody(callee->body, inner);
    labels[calls.back().returnLabel] = kernel.code.size();
    calls.pop_back();
  }

  const ModuleSyntax &module;
  const GlobalAddresses &globals;
  Kernel kernel;
  /// The instruction that each label stands before.
  std::vector<uint32_t> labels;
  std::map<std::string, const Statement *> branchTargets;
  std::vector<Call> calls;
  std::map<const Variable *, uint64_t> sharedOffsets;
};

} // namespace

std::shared_ptr<const Kernel> buildKernel(const ModuleSyntax &module,
                                          const FunctionSyntax &entry,
                                          const GlobalAddresses &globals) {
  KernelBuilder builder(module, globals, 0);
  Kernel kernel = builder.build(entry);
  // Only now is it known which static variables precede the dynamic memory.
  if (builder.usesDynamicShared && kernel.staticSharedBytes) {
    KernelBuilder again(module, globals, kernel.staticSharedBytes);
    kernel = again.build(entry);
    kernel.staticSharedBytes = again.dynamicStart;
  }
  return std::make_shared<const Kernel>(std::move(kernel));
}

} // namespace commfuse::runtime::sim
