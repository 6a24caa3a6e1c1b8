//===- PeerAccess.h - Which groups reach each other's memory ----*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_PEER_PEERACCESS_H
#define COMMFUSE_RUNTIME_TRANSPORTS_PEER_PEERACCESS_H

#include "transports/nccl/Communicator.h"

namespace commfuse::runtime::cuda {

/// Collective. Why `step` has failed on the first rank where it has, or
/// nothing.
std::string findObstacle(Bootstrap &bootstrap,
                         const std::function<void()> &step);

/// Asks NCCL once about each list of groups. All ranks get the same answers.
class PeerAccess {
public:
  struct Reach {
    /// Why these are missing. Empty if they are not.
    std::string withoutPeers, withoutMulticast;
    bool hasAskedForMulticast = false, hasHadMulticast = false;
    /// In NCCL 2.28, where the multicast addresses of windows start.
    Address multicastBase = 0;
  };

  PeerAccess(const Platform &platform, const ContextSetup &setup,
             Communicators &communicators)
      : platform(platform), setup(setup), communicators(communicators) {}

  /// Collective.
  void probe(const Groups &groups, bool wantsMulticast);
  /// Of groups that have been probed. A window may yet show an obstacle.
  Reach &operator[](const Groups &groups) { return known.at(groups); }

private:
  std::string probePeers(const Groups &groups);
  std::string probeMulticast(const Groups &groups, Reach &reach);
  /// Collective. Like `findObstacle`, and replaces a spoiled communicator.
  std::string ask(const Groups &groups,
                  const std::function<void(Communicator &)> &step);

  const Platform &platform;
  ContextSetup setup;
  Communicators &communicators;
  std::map<Groups, Reach> known;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_TRANSPORTS_PEER_PEERACCESS_H
