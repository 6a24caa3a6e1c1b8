//===- MpiAbiTest.cpp - Our declarations against mpi.h --------------------===//

#include "transports/mpi/Network.h"

#include <gtest/gtest.h>
#include <mpi.h>

namespace commfuse::runtime::mpi {
namespace {

template <typename T, typename... Choices>
constexpr bool kIsOneOf = (std::is_same_v<T, Choices> || ...);

template <typename Ours, typename Theirs>
constexpr bool areAlike() {
  if constexpr (std::is_same_v<Ours, Handle>)
    return kIsOneOf<Theirs, MPI_Comm, MPI_Datatype, MPI_Errhandler>;
  else if constexpr (std::is_same_v<Ours, Handle *>)
    return kIsOneOf<Theirs, MPI_Comm *, MPI_Request *>;
  else if constexpr (std::is_same_v<Theirs, MPI_Status *>)
    return std::is_same_v<Ours, void *>;
  else
    return std::is_same_v<Ours, Theirs>;
}

template <typename... Ours, typename... Theirs>
void expectBound(int (*ours)(Ours...), int (*theirs)(Theirs...)) {
  static_assert((areAlike<Ours, Theirs>() && ...));
  EXPECT_EQ(reinterpret_cast<void *>(ours), reinterpret_cast<void *>(theirs))
      << __PRETTY_FUNCTION__;
}

template <typename T>
Handle toHandle(T theirs) {
  EXPECT_EQ(sizeof(T), find().handleBytes);
  Handle handle = 0;
  std::memcpy(&handle, static_cast<const void *>(&theirs), sizeof(T));
  return handle;
}

TEST(MpiAbi, Constants) {
  static_assert(kSuccess == MPI_SUCCESS &&
                kThreadSerialized == MPI_THREAD_SERIALIZED &&
                kMaxErrorBytes >= MPI_MAX_ERROR_STRING &&
                sizeof(MPI_Request) <= sizeof(Handle));
  const Api &api = find();
  EXPECT_EQ(api.world, toHandle(MPI_COMM_WORLD));
  EXPECT_EQ(api.noComm, toHandle(MPI_COMM_NULL));
  EXPECT_EQ(api.uint64, toHandle(MPI_UINT64_T));
  EXPECT_EQ(api.errorsReturn, toHandle(MPI_ERRORS_RETURN));
  EXPECT_EQ(api.statusIgnore, MPI_STATUS_IGNORE);
}

TEST(MpiAbi, Functions) {
  const Api &api = find();
  expectBound(api.initThread, MPI_Init_thread);
  expectBound(api.initialized, MPI_Initialized);
  expectBound(api.finalized, MPI_Finalized);
  expectBound(api.finalize, MPI_Finalize);
  expectBound(api.queryThread, MPI_Query_thread);
  expectBound(api.errorString, MPI_Error_string);
  expectBound(api.commRank, MPI_Comm_rank);
  expectBound(api.commSize, MPI_Comm_size);
  expectBound(api.commIdup, MPI_Comm_idup);
  expectBound(api.commSplit, MPI_Comm_split);
  expectBound(api.commFree, MPI_Comm_free);
  expectBound(api.commSetErrhandler, MPI_Comm_set_errhandler);
  expectBound(api.isend, MPI_Isend);
  expectBound(api.irecv, MPI_Irecv);
  expectBound(api.ialltoallv, MPI_Ialltoallv);
  expectBound(api.iprobe, MPI_Iprobe);
  expectBound(api.test, MPI_Test);
}

TEST(MpiAbi, AnMpiThatHasNotStartedIsRefused) {
  EXPECT_THROW(Network(find(), find().world, Milliseconds(1)), Error);
}

} // namespace
} // namespace commfuse::runtime::mpi
