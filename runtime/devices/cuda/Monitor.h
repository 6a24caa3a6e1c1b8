//===- Monitor.h - Finds out that a GPU rank has failed ---------*- C++ -*-===//
//
// A caller may never wait through the runtime, but only for its own stream. So
// every call first tests what the GPU has written to the host's memory. NCCL
// has no time-out, and would keep that caller waiting for ever, so a watchdog
// thread aborts it.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_MONITOR_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_MONITOR_H

#include "core/CallLog.h"
#include "devices/cuda/Alarm.h"
#include "devices/cuda/GraphPulse.h"
#include "devices/cuda/Progress.h"
#include "transports/nccl/GraphCalls.h"
#include "transports/nccl/RemoteCalls.h"

namespace commfuse::runtime::cuda {

class Monitor {
public:
  /// Collective.
  Monitor(Gpu &gpu, const Platform &platform, const ContextSetup &setup,
          Communicators &communicators);

  /// Collective. Prepares to compare the program's calls between machines.
  void admit(const Manifest &manifest);
  /// Throws if a failure is known.
  void announce(CallId call);
  /// Names the cause, if NCCL has failed because ranks made different calls.
  void checkInStep() const { callLog.checkNeighboursAgree(); }
  /// From now on, there may be launches that nobody announces.
  void noteCallersGraph() {
    hasCallersGraphs = true;
    alarm.setTraps(true);
  }
  void noteCallersWaits() {
    if (setup.options.trapOnTimeout == 0)
      alarm.setTraps(true);
  }

  /// As Progress::mark, but does nothing in a capture. It may wait.
  void mark(const Op *op);
  /// Waits for the stream, and throws if it stalls.
  void await(size_t marksLeft = 0) { await(getPatience(), marksLeft); }
  /// The same where a first launch may compile PTX, or NCCL connect.
  void awaitSetUp();
  /// For a stream that has only a copy, and also after bad input.
  void awaitCopy() const;
  /// Waits for the stream, and throws if anything on it has failed.
  void wait();

  /// While it lives, a kernel that gives up neither traps nor ends the rank.
  class Excuse {
  public:
    explicit Excuse(Monitor &monitor)
        : alarm(monitor.alarm), lock(monitor.looking), trapped(alarm.traps()) {
      alarm.setTraps(false);
    }
    Excuse(const Excuse &) = delete;
    ~Excuse() { alarm.setTraps(trapped); }

  private:
    Alarm &alarm;
    std::scoped_lock<std::recursive_mutex> lock;
    bool trapped;
  };
  /// These two need an Excuse. The first waits for the stream, and throws if
  /// that takes too long or a kernel gives up.
  void awaitTrial(Milliseconds patience);
  /// Makes all kernels give up, and then forgets that they have. The channels
  /// are spoiled.
  void forgetTrial();

  /// Ends NCCL's work for good, and makes all of the above throw `reason`.
  void halt(const std::string &reason) noexcept;
  void stopWatching();

  Alarm alarm;
  GraphPulse pulse;
  GraphCalls graphCalls;
  /// The one that new launches use. Null if there is no peer memory.
  Address failureWord = 0;

private:
  Milliseconds getPatience() const;
  void await(Milliseconds patience, size_t marksLeft);
  void checkHalted() const;
  /// For any thread, and without a wait.
  void checkHealth();
  /// These are the words of ProgramAbi.h and TablesAbi.h.
  void checkTimeOut(uint64_t failure, uint64_t fault) const;
  /// Throws unless both are zero. The stream must be idle.
  void readWords() const;
  [[noreturn]] void failWith(const std::string &timeOut, uint64_t fault) const;
  /// Runs `work`. If it meets bad input, the rank's stream is left idle.
  template <typename Work>
  void stopOnBadInput(Work work);
  /// A bounded wait that looks at nothing else.
  bool drain() const;
  std::string describeStall(const Op *op, Milliseconds waited) const;

  void watch(const std::stop_token &stop);
  void inspect();

  Gpu &gpu;
  const Platform &platform;
  ContextSetup setup;
  Communicators &communicators;
  CallLog callLog;
  Progress progress;
  std::optional<RemoteCalls> remoteCalls;
  bool callsSpanHosts = false;
  int64_t kindsOfCall = 0;
  std::atomic<bool> hasCallersGraphs = false;
  bool hasExplainedFault = false;

  std::optional<std::string> halted;
  mutable std::mutex haltedMutex;
  /// Held by the watchdog while it looks, and by a thread that waits, which
  /// looks for itself.
  std::recursive_mutex looking;
  std::jthread watchdog;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_MONITOR_H
