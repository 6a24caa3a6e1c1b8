//===- Chunk.h - One member's part of a tensor ------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CPU_CHUNK_H
#define COMMFUSE_RUNTIME_CPU_CHUNK_H

#include "core/Operands.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace commfuse::runtime::cpu {

/// One member's chunk of a tensor, which may be cut into runs.
struct Chunk {
  /// Lies in one piece.
  Chunk(std::byte *start, size_t bytes)
      : start(start), runBytes(bytes), stride(bytes) {}
  Chunk(Address tensor, size_t runBytes, size_t member, size_t members)
      : start(toPointer(tensor) + member * runBytes), runBytes(runBytes),
        stride(runBytes * members) {}

  /// Its bytes from `offset` on, as far as they lie together.
  std::span<std::byte> from(size_t offset) const {
    if (offset == 0)
      return {start, runBytes};
    size_t within = offset % runBytes;
    return {start + offset / runBytes * stride + within, runBytes - within};
  }

  std::byte *start;
  size_t runBytes, stride;
};

inline void copy(const Chunk &to, const Chunk &from, size_t bytes) {
  for (size_t offset = 0, length; offset < bytes; offset += length) {
    std::span target = to.from(offset), source = from.from(offset);
    length = std::min(target.size(), source.size());
    std::memcpy(target.data(), source.data(), length);
  }
}

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_CPU_CHUNK_H
