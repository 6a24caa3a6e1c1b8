//===- UpdatedTables.cpp - The tables that a program updates --------------===//

#include "core/UpdatedTables.h"

#include "core/Device.h"

#include <nlohmann/json.hpp>

namespace commfuse::runtime {

UpdatedTables::UpdatedTables(const Manifest &manifest, int rank) : rank(rank) {
  for (const Op &op : manifest.ops)
    if (op.embeddings && op.embeddings->stage != schema::Stage::Lookup)
      for (size_t table = 0; table < op.embeddings->tables.size(); ++table)
        if (numbers.try_emplace(keyOf(op, table), tables.size()).second)
          tables.push_back(keyOf(op, table));
}

auto UpdatedTables::keyOf(const Op &op, size_t table) const -> Key {
  const auto &all = op.embeddings->tables;
  int member = Membership(op.embeddings->shards, rank).index;
  const std::string &name = all[table].shards[member].name;
  // Tables of one op that share a name still have counts of their own.
  auto earlier =
      std::count_if(all.begin(), all.begin() + table, [&](auto &spec) {
        return spec.shards[member].name == name;
      });
  return {op.location, earlier == 0 ? name : concat(name, " #", earlier + 1)};
}

void UpdatedTables::report(
    nlohmann::json &object,
    const std::function<uint64_t(size_t)> &countOf) const {
  for (size_t number = 0; number < tables.size(); ++number)
    object["table_updates"].push_back({{"table", tables[number].second},
                                       {"location", tables[number].first},
                                       {"updates", countOf(number)}});
}

} // namespace commfuse::runtime
