//===- Connection.cpp - How the caller lets ranks meet --------------------===//

#include "api/Connection.h"

#include "devices/cuda/Simulator.h"

namespace commfuse::runtime {

Connection::Connection(CommfuseRankOptions &options, int ranks) {
  int ways = (options.allGather != nullptr) + (options.mpiComm != nullptr) +
             (options.ncclComm != nullptr);
  if (ways > 1)
    fail("set only one of allGather, mpiComm and ncclComm");
  if (ways == 0 && ranks > 1)
    fail("a program of ", ranks,
         " ranks needs an allGather callback, an mpiComm or an ncclComm");
  // Ranks come to connect at very different times, and some steps take long.
  constexpr Milliseconds kLeastPatience = std::chrono::minutes(2);
  Milliseconds patience =
      std::max(Milliseconds(options.timeoutMs), kLeastPatience);
  if (options.mpiComm)
    useMpi(options, patience);
  else if (options.ncclComm)
    useNccl(options, patience);
  else
    allGather = [&options](const void *own, void *all, size_t bytes) {
      if (options.allGather(options.allGatherContext, own, all, bytes) != 0)
        fail("the all-gather callback failed");
    };
  if (int size = network ? network->size()
                 : nccl  ? nccl->size
                         : ranks;
      size != ranks)
    fail("the program has ", ranks, " ranks, and the communicator has ", size);
}

void Connection::useMpi(CommfuseRankOptions &options, Milliseconds patience) {
  const mpi::Api &api = mpi::find();
  mpi::Handle comm = 0;
  std::memcpy(&comm, options.mpiComm, api.handleBytes);
  // MPI would end the process.
  if (comm == 0 || comm == api.noComm)
    fail("mpiComm points to a null communicator");
  options.rank = network.emplace(api, comm, patience).rank();
  allGather = [this](const void *own, void *all, size_t bytes) {
    network->gather(own, all, bytes, network->size());
  };
}

void Connection::useNccl(CommfuseRankOptions &options, Milliseconds patience) {
  if (options.device == COMMFUSE_CPU)
    fail("an NCCL communicator cannot connect cpu ranks");
  bool isSimulated = options.device == COMMFUSE_SIM;
  nccl.emplace(isSimulated ? cuda::getSimulator().getDriver()
                           : cu::loadDriver(),
               isSimulated ? cuda::getSimulator().startNccl() : nccl::load(),
               static_cast<nccl::Comm>(options.ncclComm), patience);
  options.rank = nccl->rank;
  options.gpu = nccl->ordinal;
  allGather = std::bind_front(&cuda::CallersCommunicator::allGather, &*nccl);
}

} // namespace commfuse::runtime
