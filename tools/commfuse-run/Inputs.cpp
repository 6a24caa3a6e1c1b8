//===- Inputs.cpp - The arguments of every call on every rank -------------===//

#include "Inputs.h"

#include <random>
#include <set>

namespace commfuse::run {
namespace {

/// The keys that can supply an argument, most specific first.
std::array<std::string, 4> listKeys(int call, int rank, size_t argument) {
  std::string prefix = "call" + std::to_string(call) + ".";
  std::string name = "arg" + std::to_string(argument);
  std::string suffix = "." + std::to_string(rank);
  return {prefix + name + suffix, prefix + name, name + suffix, name};
}

/// Floats in [-1, 1) and integers in [-100, 100]. The standard fixes the
/// engine's numbers but not a distribution's, so none is used.
void fillRandomly(ElementType type, std::seed_seq &seed,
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

} // namespace

Inputs::Inputs(const Options &options, const Entry &entry)
    : types(entry.arguments) {
  if (options.inputs.empty()) {
    seed = options.seed;
    return;
  }
  file = Mapping::readFile(options.inputs);
  tensors = readSafetensors(file.bytes(), options.inputs);
  validate(options, entry.info().rankCount);
}

void Inputs::validate(const Options &options, int ranks) const {
  std::set<std::string> known;
  auto validateArgument = [&](int call, int rank, size_t argument) {
    auto keys = listKeys(call, rank, argument);
    bool supplied = false;
    for (const std::string &key : keys) {
      auto found = tensors.find(key);
      if (found == tensors.end())
        continue;
      if (found->second.type != types[argument])
        fail(options.inputs, ": tensor '", key, "' is ",
             found->second.type.str(), ", but must be ", types[argument].str());
      known.insert(key);
      supplied = true;
    }
    if (!supplied)
      fail(options.inputs, " lacks '", keys[2], "' or '", keys[3], "' (",
           types[argument].str(), ")",
           options.numberCalls ? concat(" for call ", call) : "");
  };
  for (int call = 0; call < options.calls; ++call)
    for (size_t argument = 0; argument < types.size(); ++argument)
      for (int rank = 0; rank < ranks; ++rank)
        validateArgument(call, rank, argument);

  for (const auto &[key, tensor] : tensors)
    if (!known.contains(key))
      fail(options.inputs, ": unknown tensor '", key, "'; this run has ",
           types.size(), " argument(s), ", ranks, " rank(s) and ",
           options.calls, " call(s)");
}

std::span<const std::byte> Inputs::get(int call, int rank, size_t argument,
                                       std::vector<std::byte> &space) const {
  if (!seed)
    for (const std::string &key : listKeys(call, rank, argument))
      if (auto found = tensors.find(key); found != tensors.end())
        return found->second.bytes;
  std::seed_seq sequence{std::initializer_list<uint64_t>{
      *seed, *seed >> 32, static_cast<uint64_t>(call),
      static_cast<uint64_t>(rank), argument}};
  space.resize(types[argument].bytes());
  fillRandomly(types[argument].element, sequence, space);
  return space;
}

} // namespace commfuse::run
