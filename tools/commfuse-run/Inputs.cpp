//===- Inputs.cpp - The arguments of every call on every rank -------------===//

#include "Inputs.h"

#include "RandomData.h"

#include <algorithm>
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

} // namespace

Inputs::Inputs(const Options &options, const Entry &entry)
    : types(entry.arguments), batches(options.batches) {
  if (options.inputs.empty()) {
    seed = options.seed;
    if (batches.empty())
      batches = {entry.maxBatch};
    if (int64_t most = std::ranges::max(batches); most > entry.maxBatch)
      fail("--batch is ", most, ", but the largest batch of ", entry.name,
           " is ", entry.maxBatch);
    return;
  }
  file = Mapping::readFile(options.inputs);
  tensors = readSafetensors(file.bytes(), options.inputs);
  for (int call = 0; call < options.calls; ++call)
    batches.push_back(validateCall(options, entry, call));
  refuseUnknownKeys(options, entry.ranks);
}

const TensorMap::value_type *Inputs::find(int call, int rank,
                                          size_t argument) const {
  for (const std::string &key : listKeys(call, rank, argument))
    if (auto found = tensors.find(key); found != tensors.end())
      return &*found;
  return nullptr;
}

int64_t Inputs::validateCall(const Options &options, const Entry &entry,
                             int call) const {
  std::optional<int64_t> batch;
  std::string_view batchKey;
  for (size_t argument = 0; argument < types.size(); ++argument) {
    const VaryingType &type = types[argument];
    for (int rank = 0; rank < entry.ranks; ++rank) {
      const auto *found = find(call, rank, argument);
      if (!found) {
        auto keys = listKeys(call, rank, argument);
        fail(options.inputs, " lacks '", keys[2], "' or '", keys[3], "' (",
             type.str(), ")",
             options.numberCalls ? concat(" for call ", call) : "");
      }
      const auto &[key, tensor] = *found;
      if (type.varies() && !batch) {
        batch = type.findBatch(tensor.type.at(nullptr));
        batchKey = key;
      }
      if (tensor.type != type.at(batch.value_or(1)))
        fail(options.inputs, ": tensor '", key, "' is ", tensor.type.str(),
             ", but must be ",
             type.varies() && batch
                 ? concat(type.at(*batch).str(), ", since '", batchKey,
                          "' has a batch of ", *batch)
                 : type.str());
    }
  }
  return batch.value_or(entry.maxBatch);
}

void Inputs::refuseUnknownKeys(const Options &options, int ranks) const {
  std::set<std::string> known;
  for (int call = 0; call < options.calls; ++call)
    for (size_t argument = 0; argument < types.size(); ++argument)
      for (int rank = 0; rank < ranks; ++rank)
        for (const std::string &key : listKeys(call, rank, argument))
          if (tensors.contains(key))
            known.insert(key);

  for (const auto &[key, tensor] : tensors)
    if (!known.contains(key))
      fail(options.inputs, ": unknown tensor '", key, "'; this run has ",
           types.size(), " argument(s), ", ranks, " rank(s) and ",
           options.calls, " call(s)");
}

std::span<const std::byte> Inputs::get(int call, int rank, size_t argument,
                                       std::vector<std::byte> &space) const {
  if (!seed)
    return find(call, rank, argument)->second.bytes;
  std::seed_seq sequence{std::initializer_list<uint64_t>{
      *seed, *seed >> 32, static_cast<uint64_t>(call),
      static_cast<uint64_t>(rank), argument}};
  space.resize(types[argument].bytes(batchOf(call)));
  fillRandomly(types[argument].largest.element, sequence, space);
  return space;
}

} // namespace commfuse::run
