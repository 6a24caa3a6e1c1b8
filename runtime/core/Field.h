//===- Field.h - Checked access to a JSON value -----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_FIELD_H
#define COMMFUSE_RUNTIME_CORE_FIELD_H

#include "core/ElementType.h"
#include "core/Sizes.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace commfuse::runtime {

/// A JSON value that knows its path, so that every error can name it.
class Field {
public:
  using Json = nlohmann::json;

  Field(const Json &value, std::string path)
      : value(&value), path(std::move(path)) {}

  template <typename... Parts>
  void require(bool condition, const Parts &...what) const {
    if (!condition)
      fail(path, " ", what...);
  }

  bool has(const char *key) const { return value->contains(key); }

  Field operator[](const char *key) const {
    require(has(key), "has no '", key, "'");
    return {value->at(key), path + "." + key};
  }

  std::vector<Field> list() const {
    require(value->is_array(), "must be a list");
    std::vector<Field> fields;
    for (const Json &element : *value)
      fields.emplace_back(element, concat(path, "[", fields.size(), "]"));
    return fields;
  }

  std::string text() const {
    require(value->is_string(), "must be a string");
    return *value;
  }

  bool flag() const {
    require(value->is_boolean(), "must be true or false");
    return *value;
  }

  bool flagOrFalse(const char *key) const {
    return has(key) && (*this)[key].flag();
  }

  /// A size that varies with the batch.
  size_t multipleOf(size_t maxBatch) const {
    require(number(1) % maxBatch == 0, "must be a multiple of max_batch");
    return *value;
  }

  size_t number(size_t least, size_t most = kMaxBytes) const {
    require(value->is_number_unsigned() && value->get<size_t>() >= least &&
                value->get<size_t>() <= most,
            "must be a whole number from ", least, " to ", most);
    return *value;
  }

  template <typename Enum, typename Table, typename Name = std::identity>
  Enum choice(const Table &table, Name name = {}) const {
    auto found = std::ranges::find(table, text(), name);
    require(found != std::end(table), "has the unknown value '", text(), "'");
    return static_cast<Enum>(found - std::begin(table));
  }

  ElementType elementType() const {
    return choice<ElementType>(kElementTypes, &ElementTypeInfo::name);
  }

private:
  const Json *value;
  std::string path;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_FIELD_H
