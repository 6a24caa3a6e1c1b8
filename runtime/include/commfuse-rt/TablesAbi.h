//===- TablesAbi.h - What the kernels of table ops rely on ------*- C++ -*-===//
//
// Extends ProgramAbi.h. These kernels read their tables' sizes from arrays that
// the runtime makes from the manifest, so their code does not grow with the
// number of tables. Addresses are in the device's memory.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RT_TABLESABI_H
#define COMMFUSE_RT_TABLESABI_H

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
  /// Where in the index it has a uint32_t for each id, which is its bag, and
  /// then the number of ids in use.
  uint64_t indexOffset;
};

/// The grid has `blocksPerTable` blocks for each table, a power of two.
struct EmbeddingParameters {
  uint64_t op, rank, operands, fault, tables, tableCount, blocksPerTable;
};

} // namespace commfuse::abi

#endif // COMMFUSE_RT_TABLESABI_H
