//===- Simulator.h - GPUs that interpret PTX --------------------*- C++ -*-===//
//
// The simulator stands where the CUDA driver stands: one per process, called
// from any thread. Its GPUs share one address space and all have peer access.
//
// Work advances only inside streamQuery and memcpyDtoHAsync, which run every
// GPU until all are idle or stuck. A stuck machine is not an error while a
// host thread could still unstick it: streamQuery returns NotReady, and
// %globaltimer follows the wall clock, so that kernels' time-outs fire.
// At all other times %globaltimer stands still.
//
// A failed check is sticky: every later call that runs or adds work returns
// LaunchFailed, and getErrorString gives the report.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_SIMULATOR_H
#define COMMFUSE_RUNTIME_SIM_SIMULATOR_H

#include "devices/cuda/Driver.h"

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace commfuse::runtime::sim {

struct Options {
  int gpus = 1;
  /// Few, so that small problems have more tiles than resident blocks.
  int multiprocessors = 4;
  /// Chooses among the legal executions.
  uint64_t seed = 0;
  bool checkRaces = true;

  bool operator==(const Options &) const = default;
};

/// Keeps the simulated machine alive.
using Lease = std::shared_ptr<void>;

/// Starts a fresh machine, or shares the one that other leases hold, which
/// gains the GPUs that it lacks. Throws if its other options differ.
Lease acquire(const Options &options);

/// Usable while a lease is held. moduleLoadData takes PTX only.
const cu::Driver &getDriver();

/// The ordinal of the calling thread's current context; -1 if there is none.
int currentGpu();

/// memAlloc never allocates at or above this address.
constexpr cu::DevicePtr kPlacedAddresses = 0x7800'0000'0000;

/// Maps an allocation at a free address among those too. It lives until memFree
/// has had all of its addresses.
cu::Result mapAt(cu::DevicePtr address, cu::DevicePtr allocation);

/// Far less than a real GPU's, so that small programs exceed it.
constexpr size_t kMaxPitch = 16 << 10;

/// Like memcpyAsync, but needs room on a multiprocessor whatever its size.
cu::Result copyWithKernel(cu::DevicePtr to, cu::DevicePtr from, size_t bytes,
                          cu::Stream stream);

/// Makes an address for the multimem instructions, which stands for `bytes` at
/// each of `members`, all on different GPUs. memFree frees it.
cu::Result createMulticast(cu::DevicePtr *address,
                           std::span<const cu::DevicePtr> members,
                           size_t bytes);

/// Who waits for what, a line each. Empty if the machine is idle.
std::string describeWaits();

/// How long it has been waited for without moving.
std::chrono::nanoseconds stuckFor();

/// Ends all work, and forgets its accesses and its failure.
void dropWork();

/// A JSON array with the counters of each kernel on each GPU.
std::string countersAsJson();

/// Device memory as a host task sees it. Accesses are checked like those of a
/// copy engine.
class TaskMemory {
public:
  virtual ~TaskMemory() = default;
  virtual std::span<const std::byte> read(cu::DevicePtr, size_t bytes) = 0;
  virtual std::span<std::byte> write(cu::DevicePtr, size_t bytes) = 0;
};

/// Library work that the host computes in stream order. It runs once all of
/// its parts have been enqueued and each has reached the head of its stream;
/// it follows the earlier work of those streams and precedes the later.
struct HostTask {
  std::string name;
  int parts = 1;
  /// An exception fails the machine with its message.
  std::function<void(TaskMemory &)> run;
};

cu::Result enqueueTaskPart(cu::Stream, std::shared_ptr<HostTask> task);

/// Lets the streams that hold parts of `task` go on without running it.
void cancelTask(const std::shared_ptr<HostTask> &task);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_SIMULATOR_H
