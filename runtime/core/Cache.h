//===- Cache.h - A map that forgets what is least used ----------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_CACHE_H
#define COMMFUSE_RUNTIME_CORE_CACHE_H

#include <algorithm>
#include <cstdint>
#include <map>

namespace commfuse::runtime {

/// Drops the entry that has gone unused for longest. A hit allocates nothing.
template <typename Key, typename Value, size_t Capacity = 1024>
class Cache {
public:
  /// The result is valid until the next call.
  template <typename Create>
  Value &get(const Key &key, Create create) {
    auto found = entries.find(key);
    if (found == entries.end()) {
      if (entries.size() == Capacity)
        entries.erase(std::ranges::min_element(
            entries, {}, [](auto &entry) { return entry.second.lastUse; }));
      found = entries.emplace(key, Entry{create()}).first;
    }
    found->second.lastUse = ++uses;
    return found->second.value;
  }

private:
  struct Entry {
    Value value;
    uint64_t lastUse = 0;
  };

  std::map<Key, Entry> entries;
  uint64_t uses = 0;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_CACHE_H
