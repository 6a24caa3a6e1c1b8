//===- Nccl.h - NCCL as a table of functions --------------------*- C++ -*-===//
//
// Filled from libnccl or by its double. The declarations restate the part of
// nccl.h and nccl_device.h that the runtime uses.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_TRANSPORTS_NCCL_NCCL_H
#define COMMFUSE_RUNTIME_TRANSPORTS_NCCL_NCCL_H

#include "devices/cuda/Driver.h"

#include <climits>

namespace commfuse::runtime::nccl {

using Comm = struct OpaqueComm *;
using Window = struct OpaqueWindow *;

enum class Result : int {
  Success = 0,
  UnhandledCudaError = 1,
  InvalidArgument = 4,
  InvalidUsage = 5,
  RemoteError = 6,
  InProgress = 7,
};

enum class DataType : int {
  I8 = 0,
  I32 = 2,
  I64 = 4,
  F16 = 6,
  F32 = 7,
  F64 = 8,
  BF16 = 9
};
enum class ReduceOp : int { Sum = 0, Max = 2, Min = 3, Avg = 4 };

constexpr int makeVersion(int major, int minor, int patch) {
  return major * 10000 + minor * 100 + patch;
}

constexpr unsigned kMagic = 0xcafebeef;
/// Asks for NCCL's own kernels on a window, which take a multicast object.
constexpr int kWindowSymmetric = 1;
constexpr size_t kWindowAlignment = 4096;

struct UniqueId {
  char bytes[128];
};

/// The struct as of the version that it names. Later libraries use their
/// defaults for what they have added.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = kMagic;
  unsigned version = makeVersion(2, 17, 1);
  int blocking = INT_MIN;
  int clusterSize = INT_MIN;
  int minBlocks = INT_MIN;
  int maxBlocks = INT_MIN;
  const char *network = nullptr;
};

/// Also as of the version that it names.
struct Properties {
  size_t size = sizeof(Properties);
  unsigned magic = kMagic;
  unsigned version = makeVersion(2, 29, 2);
  int rank = 0, ranks = 0, cudaDevice = 0, nvmlDevice = 0;
  bool deviceApiSupport = false, multimemSupport = false;
  int networkType = 0;
};

/// The ranks that can load from and store to each other's windows.
struct Team {
  int ranks, rank, stride;
};

/// In 2.28, a window points to device memory that starts like this.
struct WindowHeader {
  uint64_t host;
  /// Of the first rank of the team.
  uint64_t base;
  int teamRank, worldRank;
  /// Between neighbours in the team, in units of 4 GiB.
  uint32_t stride;
  /// From the multicast base, in units of 4 KiB.
  uint32_t multicastOffset;
};

/// These two are structs of 2.28, with room for the members that the runtime
/// does not use. Zeros ask for nothing.
struct DeviceRequirements {
  void *lists[2] = {};
  bool multicast = false;
  char rest[1000] = {};
};

struct DeviceComm {
  static constexpr int kVersion = makeVersion(2, 28, 9);

  char head[112] = {};
  /// Known to be here only in `kVersion`.
  uint64_t multicastBase = 0;
  char rest[1000] = {};
};

struct Api {
  Result (*getVersion)(int *);
  const char *(*getErrorString)(Result);
  const char *(*getLastError)(Comm);

  Result (*getUniqueId)(UniqueId *);
  Result (*commInit)(Comm *, int ranks, UniqueId, int rank, Config *);
  Result (*commGetAsyncError)(Comm, Result *);
  Result (*commFinalize)(Comm);
  Result (*commDestroy)(Comm);
  Result (*commAbort)(Comm);
  Result (*commCount)(Comm, int *);
  Result (*commUserRank)(Comm, int *);
  Result (*commCuDevice)(Comm, int *);

  Result (*broadcast)(const void *, void *, size_t count, DataType, int root,
                      Comm, cu::Stream);
  Result (*allGather)(const void *, void *, size_t count, DataType, Comm,
                      cu::Stream);
  Result (*reduceScatter)(const void *, void *, size_t count, DataType,
                          ReduceOp, Comm, cu::Stream);
  Result (*allReduce)(const void *, void *, size_t count, DataType, ReduceOp,
                      Comm, cu::Stream);
  Result (*send)(const void *, size_t count, DataType, int peer, Comm,
                 cu::Stream);
  Result (*recv)(void *, size_t count, DataType, int peer, Comm, cu::Stream);
  Result (*groupStart)();
  Result (*groupEnd)();

  // Null before 2.28.
  Result (*memAlloc)(void **, size_t bytes);
  Result (*memFree)(void *);
  Result (*windowRegister)(Comm, void *, size_t bytes, Window *, int flags);
  Result (*windowDeregister)(Comm, Window);
  Result (*devCommCreate)(Comm, const DeviceRequirements *, DeviceComm *);
  Result (*devCommDestroy)(Comm, const DeviceComm *);
  Team (*teamLsa)(Comm);

  // Null before 2.29.2.
  Result (*commQueryProperties)(Comm, Properties *);
  Result (*getPeerDevicePointer)(Window, size_t offset, int peer, void **);
  Result (*getMulticastPointer)(Window, size_t offset, void **);
};

/// Loads the library on first use. Throws if it is missing.
const Api &load();

} // namespace commfuse::runtime::nccl

#endif // COMMFUSE_RUNTIME_TRANSPORTS_NCCL_NCCL_H
