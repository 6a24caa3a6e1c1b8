//===- Hosts.h - Which ranks can share memory -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_HOSTS_H
#define COMMFUSE_RUNTIME_CORE_HOSTS_H

#include "core/Bootstrap.h"

#include <optional>
#include <string>

namespace commfuse::runtime {

/// Ranks are on one host if they have the same machine, host name, process ids,
/// user and COMMFUSE_HOST_ID.
class Hosts {
public:
  /// Collective. Ranks that differ in `simulatedNode` are apart too.
  Hosts(Bootstrap &bootstrap, int simulatedNode);

  bool areTogether(int rank, int other) const {
    return firstRanks[rank] == firstRanks[other];
  }
  /// A member that is not on the host of the first, if there is one.
  std::optional<int> findDistantMember(const std::vector<int> &group) const;
  /// The ranks of this host in order, this one included.
  const std::vector<int> &neighbours() const { return local; }
  int count() const;
  const std::string &nameOf(int rank) const { return names[rank]; }

private:
  /// Of each rank's host.
  std::vector<int> firstRanks;
  std::vector<std::string> names;
  std::vector<int> local;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_HOSTS_H
