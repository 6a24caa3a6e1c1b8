//===- Chunk.h - One member's part of a tensor ------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CPU_CHUNK_H
#define COMMFUSE_RUNTIME_DEVICES_CPU_CHUNK_H

#include "core/OpCall.h"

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

/// The part of this rank's input that is meant for `receiver`.
inline Chunk findInInput(const CollectiveCall &call, size_t receiver) {
  return {call.input(), call.inputRunBytes(),
          scatters(call.spec) ? receiver : 0, call.op.groupSize()};
}

inline Chunk findInResult(const CollectiveCall &call, size_t sender) {
  return {call.result(), call.resultRunBytes(), sender, call.op.groupSize()};
}

/// Takes an all-reduce's parts as one tensor, and calls fn(offset, length,
/// input, result) for each one's share of the bytes from `from` to `to`.
template <typename Fn>
void forEachPart(const CollectiveCall &call, size_t from, size_t to, Fn fn) {
  size_t start = 0;
  for (size_t part = 0; part < call.parts && std::max(start, from) < to;
       ++part) {
    size_t next = start + call.bytes(part);
    size_t begin = std::max(start, from), end = std::min(next, to);
    if (begin < end)
      fn(begin, end - begin, toPointer(call.input(part) + begin - start),
         toPointer(call.result(part) + begin - start));
    start = next;
  }
}

} // namespace commfuse::runtime::cpu

#endif // COMMFUSE_RUNTIME_DEVICES_CPU_CHUNK_H
