//===- Device.h - What a rank runs on ---------------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_DEVICE_H
#define COMMFUSE_RUNTIME_CORE_DEVICE_H

#include "core/Backoff.h"
#include "core/Hosts.h"
#include "core/OpCall.h"
#include "core/Program.h"
#include "core/StreamClock.h"

#include <functional>
#include <nlohmann/json_fwd.hpp>

namespace commfuse::runtime {

namespace mpi {
class Network;
} // namespace mpi

/// What a device is built from. All of it outlives the device.
struct RankSetup {
  const Program &program;
  /// Checked, and with the timeout filled in.
  const CommfuseRankOptions &options;
  Bootstrap &bootstrap;
  const Hosts &hosts;
  /// Null unless the caller has given an MPI communicator.
  mpi::Network *network;

  Milliseconds timeout() const { return Milliseconds(options.timeoutMs); }
  bool emulatesPeers() const { return options.emulatedLinkGbPerS != 0; }
};

/// Carries out, or enqueues, one op of the manifest.
using PreparedOp = std::function<void(OpCall)>;

/// Creating a device is collective, and prepares all of the program's ops.
class Device {
public:
  virtual ~Device() = default;

  /// Makes the device usable from this thread until the matching `leave`.
  virtual void enter() {}
  virtual void leave() noexcept {}

  /// Aligned like an arena, and freed with the device at the latest.
  virtual Address allocate(size_t bytes) = 0;
  /// The one scratch arena, which may have to lie in special memory.
  virtual Address allocateScratch(size_t bytes) { return allocate(bytes); }
  /// Returns false if `allocate` did not give this address.
  virtual bool free(Address address) = 0;
  virtual void copyToDevice(Address to, const void *from, size_t bytes) = 0;
  virtual void copyToHost(void *to, Address from, size_t bytes) = 0;

  /// Precedes each call and each replay, but no capture.
  virtual void announceCall(size_t /*function*/, int64_t /*batch*/) {}
  virtual void runOp(const OpCall &call) = 0;
  virtual void endCall() {}
  virtual void wait() {}

  /// Null if work is done at once.
  virtual void *stream() const { return nullptr; }
  virtual void setStream(void *) {}
  /// Returns a function that does the work of `call`, faster if it can.
  virtual std::function<void()> capture(const std::function<void()> &call) {
    return call;
  }

  /// Null if work is done at once.
  virtual std::unique_ptr<StreamClock> createClock() { return nullptr; }

  /// Collective. After it, no peer touches this rank's memory.
  virtual void disconnect() {}
  /// Called once, in place of `disconnect`, when the rank has failed.
  virtual void abandon() noexcept = 0;

  virtual void report(nlohmann::json &object) = 0;
};

/// Enters a device for a scope.
class DeviceScope {
public:
  explicit DeviceScope(Device &device) : device(device) { device.enter(); }
  DeviceScope(const DeviceScope &) = delete;
  ~DeviceScope() { device.leave(); }

private:
  Device &device;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_DEVICE_H
