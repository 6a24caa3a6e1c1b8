//===- HistoryMemory.h - What the access histories hold ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_RACE_HISTORYMEMORY_H
#define COMMFUSE_RUNTIME_SIM_RACE_HISTORYMEMORY_H

#include <atomic>
#include <cstdlib>
#include <malloc.h>
#include <new>

namespace commfuse::runtime::sim {

/// The heap that all histories, clocks and signals take. They are bounded, but
/// fill as calls meet in new orders, which a search for leaks must tell from a
/// leak.
inline std::atomic<size_t> historyBytes;

template <typename T>
struct HistoryAllocator {
  using value_type = T; // NOLINT(readability-identifier-naming)

  HistoryAllocator() = default;
  template <typename Other>
  HistoryAllocator(HistoryAllocator<Other>) {}
  bool operator==(const HistoryAllocator &) const = default;

  T *allocate(size_t count) {
    void *block = std::malloc(count * sizeof(T));
    if (!block)
      throw std::bad_alloc();
    historyBytes.fetch_add(sizeOf(block), std::memory_order_relaxed);
    return static_cast<T *>(block);
  }

  void deallocate(T *block, size_t) {
    historyBytes.fetch_sub(sizeOf(block), std::memory_order_relaxed);
    std::free(block);
  }

private:
  /// With its header.
  static size_t sizeOf(void *block) {
    return malloc_usable_size(block) + sizeof(size_t);
  }
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_RACE_HISTORYMEMORY_H
