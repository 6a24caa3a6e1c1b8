//===- CallLog.h - Whether ranks make the same calls ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_CALLLOG_H
#define COMMFUSE_RUNTIME_CORE_CALLLOG_H

#include "core/Device.h"
#include "core/Faults.h"
#include "core/Posix.h"

#include <atomic>

namespace commfuse::runtime {

/// A GPU's kernels and NCCL take whatever arrives for the data of their own
/// call. So the ranks of a host list their calls in shared memory, and compare
/// them without waiting. Of two ranks that differ, the later one sees it before
/// it enqueues anything.
class CallLog {
public:
  /// Collective.
  explicit CallLog(const ContextSetup &setup);

  /// Throws like `check`.
  void add(CallId call);
  /// Throws if a neighbour has made another call than this rank. Throws
  /// BadInput if one has stopped for that, before a call that this rank has
  /// made.
  void check();
  /// Throws if any rank of this machine has found such a difference, and so may
  /// have aborted NCCL. Any thread may call this.
  void checkNeighboursAgree() const;
  /// Says that this rank will make no more calls.
  void stop(const BadInput &reason);

  /// Such as "; rank 2 has not made call 7, of main", for the neighbour that is
  /// furthest behind. Empty if none is.
  std::string describeLaggard() const;

private:
  /// Far more than a host can be ahead of its GPU.
  static constexpr uint64_t kKeptCalls = 1024;

  struct alignas(128) Record {
    std::atomic<uint64_t> count;
    std::atomic<CallId> calls[kKeptCalls];
    std::atomic<bool> hasStopped;
    /// The rank, plus one, whose calls this one has found to differ.
    std::atomic<int> differsFrom;
    char reason[512];
  };

  const Directory &directory;
  const std::vector<int> &neighbours;
  Mapping memory;
  std::span<Record> records;
  Record &own;
  /// For each neighbour, the calls that have been compared.
  std::vector<uint64_t> compared;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_CALLLOG_H
