//===- Bootstrap.cpp - How ranks talk before they are connected -----------===//

#include "core/Bootstrap.h"

#include "core/Error.h"

#include <bitset>

namespace commfuse::runtime {

std::vector<Bootstrap::Message> Bootstrap::exchange(const Message &own) {
  std::vector<Message> all(size, own);
  ended = true;
  if (size > 1)
    callback(&own, all.data(), sizeof(Message));
  for (int peer = 0; peer < size; ++peer)
    if (all[peer].failed)
      fail("rank ", peer, " failed: ", all[peer].payload);
  ended = false;
  return all;
}

std::vector<bool> Bootstrap::any(const std::vector<bool> &flags) {
  using Bits = std::bitset<2048>;
  std::vector<bool> merged;
  while (merged.size() < flags.size()) {
    Bits bits;
    size_t count = std::min(bits.size(), flags.size() - merged.size());
    for (size_t i = 0; i < count; ++i)
      bits[i] = flags[merged.size() + i];
    for (const Bits &others : allGather(bits))
      bits |= others;
    for (size_t i = 0; i < count; ++i)
      merged.push_back(bits[i]);
  }
  return merged;
}

void Bootstrap::abandon(std::string_view reason) {
  if (ended || size == 1)
    return;
  ended = true;
  Message own{.failed = true};
  reason.copy(own.payload, sizeof(own.payload) - 1);
  std::vector<Message> all(size);
  try {
    callback(&own, all.data(), sizeof(Message));
  } catch (const Error &) {
    // `reason` is the better one to report.
    return;
  }
}

} // namespace commfuse::runtime
