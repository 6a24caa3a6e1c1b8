//===- CallLog.h - Whether ranks make the same calls ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_CALLLOG_H
#define COMMFUSE_RUNTIME_CORE_CALLLOG_H

#include "core/Device.h"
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
  explicit CallLog(const RankSetup &setup);

  /// Throws like `check`.
  void add(size_t function, int64_t batch);
  /// Throws if a neighbour has made another call than this rank.
  void check();

  /// Such as "; rank 2 has not made call 7, of main", for the neighbour that is
  /// furthest behind. Empty if none is.
  std::string describeLaggard() const;

private:
  /// Far more than a host can be ahead of its GPU.
  static constexpr uint64_t kKeptCalls = 1024;

  struct alignas(128) Record {
    std::atomic<uint64_t> count;
    /// The function in the upper half, and the batch in the lower.
    std::atomic<uint64_t> calls[kKeptCalls];
  };

  std::string describe(uint64_t call) const;

  const Manifest &manifest;
  const std::vector<int> &neighbours;
  Mapping memory;
  std::span<Record> records;
  Record &own;
  /// For each neighbour, the calls that have been compared.
  std::vector<uint64_t> compared;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_CALLLOG_H
