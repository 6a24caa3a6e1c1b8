//===- TablesAbi.h - What the kernels of table ops rely on ------*- C++ -*-===//
//
// Extends ProgramAbi.h. These kernels read their tables' sizes from arrays that
// the runtime makes from the manifest, so their code does not grow with the
// number of tables. Addresses are in the device's memory.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RT_TABLESABI_H
#define COMMFUSE_RT_TABLESABI_H

#include <bit>
#include <cstdint>

namespace commfuse::abi {

//===----------------------------------------------------------------------===//
// Bad input
//===----------------------------------------------------------------------===//
//
// Each rank has a fault word, which only rises. Bad input stops no kernel, so
// the ranks stay in step. An exchange with a header leaves all its members with
// the greatest of their words, and then delivers only zeros. An update follows
// such an exchange among all ranks, and does nothing if the word is set. So it
// happens on all ranks or on none.

/// What the parameter `fault` points to. From version 2 on, a kernel that
/// raises the word also stores its own value at `hostFault`, in the host's
/// memory.
struct FaultState {
  uint64_t word, hostFault;
};

/// A cause comes after its effects.
enum class Fault : uint8_t {
  None,
  BeyondCapacity,
  WrongTotal,
  NegativeCount,
  BadId,
  TooLong,
  NegativeLength,
  OtherBatch
};

/// The word holds the fault, the op, its table and the rank, from the top down.
/// An exchange numbers only its tables with counts.
constexpr int kFaultKindShift = 56, kFaultOpShift = 32, kFaultTableShift = 16;

/// The word of a rank that has given up waiting, whose updates must not happen
/// either. Its failure word says more.
constexpr uint64_t kGaveUp = 1;

/// Sums of counts stop at the first, which is beyond every capacity. The second
/// stands for a sum with a negative term.
constexpr uint32_t kTooMany = uint32_t{1} << 31, kNegative = UINT32_MAX;

//===----------------------------------------------------------------------===//
// Operands
//===----------------------------------------------------------------------===//
//
// A kernel's parameters end with the op's operands, padded with zeros to whole
// steps. If there are too many, it reads them at `operands` instead, where
// launches of the kernel `spill` have put them. That takes an address and then
// the most operands.

constexpr uint64_t kOperandStep = 32, kMostInlineOperands = 480;

constexpr uint64_t countInlineOperands(uint64_t operands) {
  return operands > kMostInlineOperands
             ? 0
             : (operands + kOperandStep - 1) / kOperandStep * kOperandStep;
}

//===----------------------------------------------------------------------===//
// Exchanges
//===----------------------------------------------------------------------===//

/// What a member tells all others, unless the op has only tables without
/// counts. For each table with counts there follow the uint32_t rows that it
/// sends to each member.
struct ExchangeHeader {
  uint64_t fault, batch;
};

/// `fixed + perBatch * batch` bytes.
struct ScaledBytes {
  uint64_t fixed, perBatch;
};

struct CountedTable {
  /// The operand with its counts.
  uint64_t counts;
  uint64_t countBytes, countsPerMember;
  uint64_t isShared, isExact;
  uint64_t rows, capacity;
};

constexpr uint64_t kOneRowEach = UINT64_MAX;

/// How operand i becomes result i.
struct ExchangePart {
  /// Whose rows in the headers count for it, or kOneRowEach.
  uint64_t table;
  ScaledBytes row;
  /// The rows of the result.
  uint64_t capacity;
  uint64_t isShared;
  /// Zero unless the members' rows are cut into runs that take turns.
  ScaledBytes inputRun, resultRun;
  /// Peers write a direct part into the result, in the scratch arena, and any
  /// other at `staging` in the data area, which starts with the headers.
  uint64_t isDirect, staging;
  /// That each member's rows are cut into, for as many warps.
  uint64_t slices;
};

/// NCCL needs the sizes of messages on the host. Up to this capacity it sends
/// them whole, which takes less time than waiting for their counts.
constexpr uint64_t kMostPaddedBytes = 64 << 10;

struct ExchangeSlice {
  uint32_t part, index;
};

/// Of the op's `kernel`, which does it all over a channel. Or else `count`
/// writes this member's header, the runtime gathers the headers, `pack` writes
/// a message for each member, the runtime moves those, and `unpack` reads them.
/// Any number of blocks will do, if those of `kernel` are resident together.
struct ExchangeParameters {
  uint64_t view, op, batch, operands, fault;
  /// This rank's place in the group, and the members' uint32_t ranks.
  uint64_t index, ranks;
  uint64_t tables, tableCount, parts, partCount, slices, sliceCount;
  uint64_t headerBytes;
  /// Not for `kernel`. Each holds an entry for each member. A message has the
  /// rows of each part in order, aligned like a tensor. `pack` puts this
  /// member's rows for itself straight into the results.
  uint64_t headers, outbox, inbox, messageStride;
};

//===----------------------------------------------------------------------===//
// Embeddings
//===----------------------------------------------------------------------===//

struct EmbeddingTable {
  /// A CommfuseType.
  uint64_t type;
  uint64_t rowBytes;
  /// This rank holds `ownRows` of the `rows`, from `firstRow` on.
  uint64_t rows, firstRow, ownRows;
  uint64_t isMean;
  uint64_t ids, idBytes, bags, lengthBytes;
  /// Where its part of the index starts, in bytes.
  uint64_t indexOffset;
};

/// A table's part of the index is made of uint32_t: each id's bag, the number
/// of ids in use, and from version 2 on the update's seed, a link for each id
/// and the heads of the buckets. A hash puts each of the rank's rows in a
/// bucket, whose chain leads through its ids from the last to the first. A link
/// is an id's place plus one, or zero at the end.
constexpr uint64_t countBuckets(uint64_t ids) { return std::bit_ceil(ids); }
constexpr uint64_t countIndexWords(uint64_t ids) {
  return 2 * ids + 2 + countBuckets(ids);
}

/// From version 2 on, one for each table follows the array `tables`.
struct UpdateCounter {
  /// The uint64_t count of the table's updates, and its copy on the host.
  uint64_t count, hostCount;
  /// Tells the table's random numbers from other tables'.
  uint64_t salt;
};

/// A lookup and an update add up this many rows at a time, and then those sums.
constexpr uint64_t kRowsPerPartialSum = 256;

/// These two serve the host's integers and the kernel generator's alike. The
/// first is MurmurHash3's finalizer.
template <typename Word>
constexpr Word scramble(Word x) {
  x = (x ^ x / 0x10000) * 0x85EBCA6B;
  x = (x ^ x / 0x2000) * 0xC2B2AE35;
  return x ^ x / 0x10000;
}

/// An update's seed is mixIn(salt, count), and an element's random bits are
/// mixIn(mixIn(seed, id), column).
template <typename Word>
constexpr Word mixIn(Word state, Word value) {
  return scramble(scramble(state + 0x9E3779B9) ^ value);
}

/// The grid has `blocksPerTable` blocks for each table, a power of two.
struct EmbeddingParameters {
  uint64_t op, rank, operands, fault, tables, tableCount, blocksPerTable;
};

} // namespace commfuse::abi

#endif // COMMFUSE_RT_TABLESABI_H
