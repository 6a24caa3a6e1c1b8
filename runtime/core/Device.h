//===- Device.h - What a rank runs on ---------------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_DEVICE_H
#define COMMFUSE_RUNTIME_CORE_DEVICE_H

#include "core/Backoff.h"
#include "core/Directory.h"
#include "core/Hosts.h"
#include "core/PreparedAlternative.h"
#include "core/StreamClock.h"

#include <functional>
#include <nlohmann/json_fwd.hpp>

namespace commfuse::runtime {

namespace mpi {
class Network;
} // namespace mpi

/// What a device is built from. All of it outlives the device.
struct ContextSetup {
  /// Checked, and with the timeout filled in.
  const CommfuseRankOptions &options;
  Bootstrap &bootstrap;
  const Hosts &hosts;
  const Directory &directory;
  /// Null unless the caller has given an MPI communicator.
  mpi::Network *network;

  Milliseconds timeout() const { return Milliseconds(options.timeoutMs); }
  bool emulatesPeers() const { return options.emulatedLinkGbPerS != 0; }
};

/// The same with one of the context's programs.
struct RankSetup : ContextSetup {
  const Program &program;
  /// Its first number in the directory.
  int base;

  uint64_t idOf(const Op &op) const { return base + op.index; }
};

/// As commfuseSetGemmOptions has them.
struct GemmOptions {
  bool allowsTf32 = false;
  int reservedMultiprocessors = 0;

  auto operator<=>(const GemmOptions &) const = default;
};

/// A program with all of its ops prepared. Destroying it is not collective, and
/// needs the device to be idle or to have failed.
class Executable {
public:
  virtual ~Executable() = default;

  /// Returns the scratch arena, which moves when another program is loaded.
  virtual Address beginCall() = 0;
  virtual void runOp(const OpCall &call) = 0;
  /// Makes later work follow an async op.
  virtual void join(const Op &op) = 0;
  virtual void endCall() = 0;

  /// Returns a function that does the work of `call`, faster if it can.
  virtual std::function<void()> capture(const std::function<void()> &call) {
    return call;
  }

  /// Null if work is done at once.
  virtual std::unique_ptr<StreamClock> createClock() { return nullptr; }
  virtual void report(nlohmann::json &object) = 0;
};

/// What the programs of a context share. Creating one is collective.
class Device {
public:
  virtual ~Device() = default;

  /// Makes the device usable from this thread until the matching `leave`.
  /// If that fails, so does what follows.
  virtual void enter() noexcept {}
  virtual void leave() noexcept {}

  /// Collective. All ranks must be idle, and hold the same executables. If it
  /// fails, those stay usable.
  virtual std::unique_ptr<Executable> load(const RankSetup &setup) = 0;

  /// Aligned like an arena, and freed with the device at the latest.
  virtual Address allocate(size_t bytes) = 0;
  virtual void free(Address address) = 0;
  virtual void copyToDevice(Address to, const void *from, size_t bytes) = 0;
  virtual void copyToHost(void *to, Address from, size_t bytes) = 0;

  /// Precedes each call and each replay, but no capture.
  virtual void announceCall(CallId) {}
  virtual void wait() {}

  /// From now on, the caller may wait for results by other means than `wait`.
  virtual void noteCallersWaits() {}
  /// Null if work is done at once.
  virtual void *stream() const { return nullptr; }
  virtual void setStream(void *) {}
  virtual void setGemmOptions(GemmOptions) {}

  /// Collective, and once there is no executable.
  virtual void disconnect() = 0;
  /// Called in place of `disconnect` when the rank has failed.
  virtual void abandon() noexcept = 0;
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
