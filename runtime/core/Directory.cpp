//===- Directory.cpp - Numbers for a context's ops and functions ----------===//

#include "core/Directory.h"

#include "core/Faults.h"

#include <algorithm>

namespace commfuse::runtime {

constexpr char kUnknown[] = "a program that this rank has destroyed";

int Directory::add(std::shared_ptr<const Program> program) {
  constexpr size_t kMostOps = size_t{1}
                              << (abi::kFaultKindShift - abi::kFaultOpShift);
  const Manifest &manifest = program->manifest;
  size_t count =
      std::max({manifest.ops.size(), manifest.functions.size(), size_t{1}});
  if (next + count > kMostOps)
    fail("a context can load at most ", kMostOps, " ops in its life");
  std::scoped_lock lock(mutex);
  programs[next] = std::move(program);
  return std::exchange(next, next + count);
}

void Directory::remove(int base) {
  std::scoped_lock lock(mutex);
  programs.erase(base);
}

std::pair<std::shared_ptr<const Program>, int>
Directory::find(uint64_t id) const {
  std::scoped_lock lock(mutex);
  auto above = programs.upper_bound(id);
  if (above == programs.begin())
    return {};
  return {std::prev(above)->second, std::prev(above)->first};
}

std::string Directory::describeOp(uint64_t id) const {
  auto [program, base] = find(id);
  if (!program || id - base >= program->manifest.ops.size())
    return concat("an op of ", kUnknown);
  return program->manifest.ops[id - base].describe();
}

std::string Directory::describeCall(CallId call) const {
  auto [program, base] = find(call.function);
  if (!program || call.function - base >= program->manifest.functions.size())
    return kUnknown;
  const FunctionSpec &function =
      program->manifest.functions[call.function - base];
  std::string text = function.name;
  if (function.maxBatch != 1)
    text += concat(" with a batch of ", call.batch);
  if (call.isInGraph)
    text += " in a graph";
  if (base != 0)
    text += concat(" in plan ", program->manifest.planHash.substr(0, 8));
  return text;
}

void Directory::checkFault(uint64_t word) const {
  if (word <= abi::kGaveUp)
    return;
  uint64_t belowKind = word % (uint64_t{1} << abi::kFaultKindShift);
  auto [program, base] = find(belowKind >> abi::kFaultOpShift);
  if (!program)
    throw BadInput(concat("there was bad input to ", kUnknown));
  runtime::checkFault(word -
                          (static_cast<uint64_t>(base) << abi::kFaultOpShift),
                      program->manifest);
}

} // namespace commfuse::runtime
