//===- Tables.h - The tables of an op, as the manifest has them -*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_TABLES_H
#define COMMFUSE_RUNTIME_CORE_TABLES_H

#include "commfuse-rt/TablesAbi.h"

#include <cstddef>
#include <string>
#include <vector>

namespace commfuse::runtime {

class Field;
struct Op;

inline size_t bytesAt(abi::ScaledBytes bytes, int64_t batch) {
  return bytes.fixed + bytes.perBatch * batch;
}

struct ExchangeSpec {
  /// An op without tables is a vote: its headers alone spread bad input.
  bool hasHeaders() const { return parts.empty() || !tables.empty(); }

  std::vector<abi::ExchangePart> parts;
  /// These two are of the tables with counts.
  std::vector<abi::CountedTable> tables;
  std::vector<std::string> names;
  size_t headerBytes = 0;
  /// The most that a member sends to one other, and to all.
  size_t mostMessageBytes = 0, mostSentBytes = 0;
};

struct EmbeddingSpec {
  /// A table as one member holds it.
  struct Shard {
    std::string name;
    size_t rows, firstRow, ownRows;
  };

  abi::EmbeddingTable describeFor(int member) const;

  /// Lacks what `shards` has.
  abi::EmbeddingTable common;
  std::vector<Shard> shards;
};

/// These read the op's `tables`. Its groups or shards must be in place.
void parseExchange(const Field &field, Op &op);
void parseEmbeddings(const Field &field, Op &op, int abiVersion);

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_TABLES_H
