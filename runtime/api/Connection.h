//===- Connection.h - How the caller lets ranks meet ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_API_CONNECTION_H
#define COMMFUSE_RUNTIME_API_CONNECTION_H

#include "core/Bootstrap.h"
#include "transports/mpi/Network.h"
#include "transports/nccl/CallersCommunicator.h"

namespace commfuse::runtime {

/// Makes an all-gather of whichever the options have: a callback, an MPI
/// communicator or an NCCL communicator.
class Connection {
public:
  /// Collective. Fills in what a communicator says about this rank.
  Connection(CommfuseRankOptions &options, int ranks);

  Bootstrap::AllGather allGather;
  std::optional<mpi::Network> network;

private:
  void useMpi(CommfuseRankOptions &options, Milliseconds patience);
  void useNccl(CommfuseRankOptions &options, Milliseconds patience);

  std::optional<cuda::CallersCommunicator> nccl;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_API_CONNECTION_H
