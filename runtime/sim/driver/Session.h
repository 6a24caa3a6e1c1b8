//===- Session.h - The machine, its handles and its errors ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_DRIVER_SESSION_H
#define COMMFUSE_RUNTIME_SIM_DRIVER_SESSION_H

#include "core/Error.h"
#include "sim/driver/Module.h"
#include "sim/machine/Machine.h"

#include <mutex>

namespace commfuse::runtime::sim {

/// A call that the real driver would refuse. The machine stays usable.
struct Refusal {
  cu::Result result;
  std::string message;
};

template <typename... Parts>
[[noreturn]] void refuse(cu::Result result, const Parts &...parts) {
  throw Refusal{result, concat(parts...)};
}

/// Hands out handles that are never reused, and checks those handed back.
template <typename Handle, typename Value>
class HandleTable {
public:
  explicit HandleTable(const char *what) : what(what) {}

  Handle add(Value value) {
    // Small values stand for the default streams.
    static uintptr_t next = 0x100;
    return values.emplace(reinterpret_cast<Handle>(next++), std::move(value))
        .first->first;
  }

  Value &operator[](Handle handle) {
    auto found = values.find(handle);
    if (found == values.end())
      refuse(cu::Result::InvalidHandle, "not a live ", what);
    return found->second;
  }

  Value remove(Handle handle) {
    Value value = std::move((*this)[handle]);
    values.erase(handle);
    return value;
  }

private:
  std::map<Handle, Value> values;
  const char *what;
};

/// What the leases share.
class Session {
public:
  explicit Session(const Options &options);

  /// Guards the one session, and the pointer to it.
  static std::mutex mutex;
  static Session *current;

  /// The GPUs whose contexts the calling thread has pushed.
  static std::vector<int> &contextStack();
  int currentGpu() const;
  void checkDevice(int device) const;

  Region &allocate(uint64_t bytes);
  /// Adds GPUs until there are that many.
  void grow(int gpus);

  /// A null handle is the default stream of the current context.
  Stream &streamOf(cu::Stream handle);
  /// Refuses if a check has failed.
  void requireHealth() const;
  void enqueue(cu::Stream handle, std::shared_ptr<Operation> operation);
  void advance();
  [[noreturn]] void failMachine(std::string report);

  Machine machine;
  std::vector<cu::Context> primaryContexts;
  HandleTable<cu::Context, int> contexts{"context"};
  HandleTable<cu::Stream, Stream *> streams{"stream"};
  /// The latest record of each event, if any.
  HandleTable<cu::Event, std::shared_ptr<RecordOperation>> events{"event"};
  HandleTable<cu::Module, std::unique_ptr<LoadedModule>> modules{"module"};
  HandleTable<cu::Function, LoadedFunction *> functions{"function"};
  std::map<cu::Module, std::map<std::string, cu::Function>> functionHandles;
  std::map<HostTask *, std::shared_ptr<TaskProgress>> tasks;
  /// The device's address of each allocation in the host's memory.
  std::map<void *, uint64_t> pinned;
  /// The report of the check that failed.
  std::string failure;

private:
  std::vector<Stream *> defaultStreams;
};

/// Runs `body` under the lock, and turns a refusal into its result.
cu::Result callSession(const std::function<void(Session &)> &body);

/// The message of the calling thread's last refusal with this result.
const char *explainResult(cu::Result result);

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_DRIVER_SESSION_H
