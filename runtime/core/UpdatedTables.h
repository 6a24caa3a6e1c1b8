//===- UpdatedTables.h - The tables that a program updates ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_UPDATEDTABLES_H
#define COMMFUSE_RUNTIME_CORE_UPDATEDTABLES_H

#include "core/Manifest.h"

#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>

namespace commfuse::runtime {

/// Numbers them by their names and their updates' locations, which the copies
/// of an op in a pipelined loop share.
class UpdatedTables {
public:
  UpdatedTables(const Manifest &manifest, int rank);

  size_t size() const { return tables.size(); }
  /// Of a table of an `embedding_index` or an `embedding_update`.
  size_t numberOf(const Op &op, size_t table) const {
    return numbers.at(keyOf(op, table));
  }

  /// Adds the key `table_updates`, if there are any.
  void report(nlohmann::json &object,
              const std::function<uint64_t(size_t)> &countOf) const;

private:
  /// The location and the name.
  using Key = std::pair<std::string, std::string>;

  Key keyOf(const Op &op, size_t table) const;

  int rank;
  std::vector<Key> tables;
  std::map<Key, size_t> numbers;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_UPDATEDTABLES_H
