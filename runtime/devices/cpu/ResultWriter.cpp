//===- ResultWriter.cpp - Stores that may bypass the caches ---------------===//

#include "devices/cpu/ResultWriter.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace commfuse::runtime::cpu {

#ifdef __x86_64__
static bool isWorthStreaming(size_t footprint) {
  static const long cacheBytes =
      __builtin_cpu_supports("avx") ? sysconf(_SC_LEVEL3_CACHE_SIZE) : 0;
  return cacheBytes > 0 && footprint >= static_cast<size_t>(cacheBytes);
}

/// Zeros, if `from` is null.
[[gnu::target("avx")]] static void
streamLines(std::byte *to, const std::byte *from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += sizeof(__m256i))
    _mm256_stream_si256(
        reinterpret_cast<__m256i *>(to + done),
        from
            ? _mm256_loadu_si256(reinterpret_cast<const __m256i *>(from + done))
            : _mm256_setzero_si256());
}

static void fenceStreams() { _mm_sfence(); }
#else
static bool isWorthStreaming(size_t) { return false; }
static void streamLines(std::byte *, const std::byte *, size_t) {}
static void fenceStreams() {}
#endif

/// The bytes before the first whole cache line, and those of all whole lines.
static std::pair<size_t, size_t> findLines(const std::byte *start,
                                           size_t bytes) {
  constexpr size_t kLine = 64;
  size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(start) % kLine);
  return {head, (bytes - head) / kLine * kLine};
}

ResultWriter::ResultWriter(size_t footprint)
    : streams(isWorthStreaming(footprint)) {}

ResultWriter::~ResultWriter() {
  if (streams)
    fenceStreams();
}

void ResultWriter::copy(std::byte *to, const std::byte *from,
                        size_t bytes) const {
  if (!streams) {
    std::copy_n(from, bytes, to);
    return;
  }
  auto [head, lines] = findLines(to, bytes);
  std::copy_n(from, head, to);
  streamLines(to + head, from + head, lines);
  std::copy(from + head + lines, from + bytes, to + head + lines);
}

void ResultWriter::clear(std::byte *to, size_t bytes) const {
  auto [head, lines] = findLines(to, streams ? bytes : 0);
  std::fill_n(to, head, std::byte{});
  if (lines != 0)
    streamLines(to + head, nullptr, lines);
  std::fill(to + head + lines, to + bytes, std::byte{});
}

} // namespace commfuse::runtime::cpu
