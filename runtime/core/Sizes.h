//===- Sizes.h - Byte counts that cannot overflow ---------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_SIZES_H
#define COMMFUSE_RUNTIME_CORE_SIZES_H

#include "core/Error.h"

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <string_view>
#include <unistd.h>

namespace commfuse::runtime {

/// Beyond any machine, and small enough that sums of many sizes fit 64 bits.
constexpr size_t kMaxBytes = size_t{1} << 46;

constexpr size_t alignUp(size_t bytes, size_t alignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

inline size_t multiplySizes(size_t left, size_t right) {
  size_t product;
  if (__builtin_mul_overflow(left, right, &product) || product > kMaxBytes)
    fail("a buffer would exceed ", kMaxBytes >> 40, " TiB");
  return product;
}

/// Linux grants more memory than it has, and kills the process that uses it.
inline void checkFitsInMemory(size_t bytes, std::string_view purpose) {
  size_t limit = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  size_t containerLimit;
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> containerLimit)
    limit = std::min(limit, containerLimit);
  if (bytes > limit)
    fail("not enough memory for ", purpose, ": ", bytes >> 20,
         " MiB are needed, and this machine has ", limit >> 20, " MiB");
}

/// Lays buffers out one after another.
class Layout {
public:
  static constexpr size_t kAlignment = 256;

  /// Returns the new buffer's offset.
  size_t add(size_t bytes) {
    size_t offset = end;
    end = multiplySizes(1, end + alignUp(bytes, kAlignment));
    return offset;
  }

  size_t size() const { return end; }

private:
  size_t end = 0;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_SIZES_H
