//===- Bootstrap.cpp - How ranks talk before they are connected -----------===//

#include "core/Bootstrap.h"

#include "core/Error.h"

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
