//===- NetworkChannel.h - A group that spans hosts --------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORKCHANNEL_H
#define COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORKCHANNEL_H

#include "core/Device.h"
#include "transports/mpi/Network.h"

namespace commfuse::runtime::cpu {

/// In a round, each member sends one message to every other. Messages say which
/// op and batch they are of, and the receiver always has room for the largest,
/// so ranks that are out of step find out without harm.
class NetworkChannel {
public:
  NetworkChannel(const RankSetup &setup, Membership group, int tag,
                 size_t mostBytes);

  /// Begins a round.
  void open(const OpCall &call);
  /// Where to write what `send` takes from this box.
  std::byte *outbox(size_t box) const { return links[box].out + kHeaderBytes; }
  /// Where `receive` leaves a member's message.
  std::byte *inbox(size_t member) const {
    return member == after(0) ? outbox(member)
                              : links[member].in + kHeaderBytes;
  }
  void send(size_t member, size_t box, size_t bytes);
  /// Of this member's own box.
  void sendToAll(size_t bytes);
  /// Waits for a member's message, which stays until the next round. This
  /// member's own is its box.
  std::byte *receive(size_t member);
  /// Ends the round, when all messages have been sent and received.
  void close();

  /// For a request that needs all members.
  void awaitAll(mpi::Network::Request &request, const Op &op);

  /// The member `steps` after this one. Where each sends downwards and receives
  /// upwards, no two want one link at a time.
  size_t after(int steps) const {
    return (group.index + group.size() + steps) % group.size();
  }

  const Membership group;
  mpi::Network &network;

private:
  /// Keeps the data aligned to a cache line.
  static constexpr size_t kHeaderBytes = 64;

  struct Header {
    uint64_t op;
    int64_t batch;
  };

  struct Link {
    std::byte *out, *in;
    mpi::Network::Request sent, received;
  };

  /// `member` is empty if any may be missing.
  void await(mpi::Network::Request &request, const Op &op,
             std::optional<size_t> member);

  RankSetup setup;
  int tag;
  size_t stride;
  mpi::Network::Buffer buffer;
  std::vector<Link> links;
  const Op *currentOp = nullptr;
  Header current{};
};

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_TRANSPORTS_MPI_NETWORKCHANNEL_H
