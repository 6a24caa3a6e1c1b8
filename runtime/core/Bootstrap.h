//===- Bootstrap.h - How ranks talk before they are connected ---*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_BOOTSTRAP_H
#define COMMFUSE_RUNTIME_CORE_BOOTSTRAP_H

#include "commfuse-rt/Runtime.h"

#include <cstring>
#include <functional>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

namespace commfuse::runtime {

/// Wraps the user's all-gather. Every message has one size, so that a rank that
/// fails can take part in whichever exchange the others have reached.
class Bootstrap {
public:
  /// Like CommfuseAllGather, but throws on failure.
  using AllGather =
      std::function<void(const void *own, void *all, size_t bytes)>;

  Bootstrap(int rank, int size, AllGather callback)
      : rank(rank), size(size), callback(std::move(callback)) {}

  /// Throws if any rank has called `abandon`.
  template <typename T>
  std::vector<T> allGather(const T &own) {
    static_assert(std::is_trivially_copyable_v<T> &&
                  sizeof(T) <= sizeof(Message::payload));
    Message message{};
    std::memcpy(message.payload, &own, sizeof(T));
    std::vector<T> values;
    for (const Message &received : exchange(message))
      std::memcpy(static_cast<void *>(&values.emplace_back()), received.payload,
                  sizeof(T));
    return values;
  }

  /// For each flag, whether any rank has set it. All have equally many.
  std::vector<bool> any(const std::vector<bool> &flags);

  void barrier() { exchange({}); }

  /// Makes the other ranks' next exchange throw `reason`.
  void abandon(std::string_view reason);

  const int rank, size;

private:
  struct Message {
    bool failed;
    char payload[511];
  };

  std::vector<Message> exchange(const Message &own);

  AllGather callback;
  /// No rank exchanges again after one has failed.
  bool ended = false;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_BOOTSTRAP_H
