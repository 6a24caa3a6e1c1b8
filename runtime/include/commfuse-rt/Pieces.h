//===- Pieces.h - How a fused op is cut for NCCL ----------------*- C++ -*-===//
//
// The runtime follows this rule, and the cost model counts on it.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RT_PIECES_H
#define COMMFUSE_RT_PIECES_H

#include <algorithm>
#include <cstdint>

namespace commfuse::abi {

/// The pieces of a fused op whose GEMMs have `rows` rows in all. Smaller GEMMs
/// would leave the GPU idle, and each further collective adds its latency.
constexpr int64_t countPieces(int64_t rows, int64_t members) {
  constexpr int64_t kLeastRows = 1024, kMostPieces = 4;
  return std::clamp<int64_t>(std::min(rows / kLeastRows, rows / members), 1,
                             kMostPieces);
}

} // namespace commfuse::abi

#endif // COMMFUSE_RT_PIECES_H
