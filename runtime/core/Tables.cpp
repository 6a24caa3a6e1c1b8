//===- Tables.cpp - The tables of an op, as the manifest has them ---------===//

#include "core/Tables.h"

#include "commfuse-rt/ProgramAbi.h"
#include "core/Field.h"
#include "core/Manifest.h"

namespace commfuse::runtime {
namespace {

constexpr size_t kMostTables = 4096;

std::vector<Field> listTables(const Field &field) {
  std::vector<Field> tables = field["tables"].list();
  field.require(tables.size() <= kMostTables, "has too many tables");
  return tables;
}

size_t parseIndexBytes(const Field &field) {
  ElementType type = field.elementType();
  field.require(type == ElementType::I32 || type == ElementType::I64,
                "must be i32 or i64");
  return sizeOf(type);
}

abi::ScaledBytes parseScaled(const Field &field, const Op &op) {
  if (field["varies"].flag())
    return {0, field["bytes"].multipleOf(op.maxBatch) / op.maxBatch};
  return {field["bytes"].number(0), 0};
}

/// The part's input has `rows` rows.
void addPart(abi::ExchangePart part, size_t rows, Op &op) {
  ExchangeSpec &spec = op.exchange;
  size_t rowBytes = bytesAt(part.row, op.maxBatch), members = op.groupSize();
  size_t mostRows = part.table == abi::kOneRowEach
                        ? 1
                        : std::min<size_t>(rows, part.capacity);
  size_t most = multiplySizes(mostRows, rowBytes);
  spec.mostMessageBytes += alignUp(most, abi::kTensorAlignment);
  spec.mostSentBytes +=
      multiplySizes(rowBytes, part.isShared ? rows * members : rows) +
      members * abi::kTensorAlignment;

  // Enough for all warps, but not so many that finding the rows dominates.
  constexpr size_t kSliceBytes = 4096, kMostSlices = 1024;
  size_t resultBytes = multiplySizes(part.capacity, rowBytes);
  part.slices = std::min(alignUp(resultBytes, members * kSliceBytes) /
                             (members * kSliceBytes),
                         std::max<size_t>(kMostSlices / members, 1));
  spec.parts.push_back(part);
}

void addFixed(const Field &table, Op &op) {
  abi::ExchangePart part{.table = abi::kOneRowEach,
                         .row = parseScaled(table["chunk"], op),
                         .capacity = op.groupSize()};
  for (auto [key, run] : {std::pair("input_run", &part.inputRun),
                          std::pair("result_run", &part.resultRun)}) {
    if (!table.has(key))
      continue;
    *run = parseScaled(table[key], op);
    for (int64_t batch : {int64_t{1}, op.maxBatch})
      table.require(bytesAt(*run, batch) != 0 &&
                        bytesAt(part.row, batch) % bytesAt(*run, batch) == 0,
                    "has a run that does not divide its chunk");
  }
  addPart(part, op.groupSize(), op);
}

void addCounted(const Field &field, Op &op) {
  ExchangeSpec &spec = op.exchange;
  abi::CountedTable table{.counts = spec.parts.size() + 1,
                          .countBytes = parseIndexBytes(field["count_type"]),
                          .countsPerMember =
                              field["counts_per_member"].number(0, INT32_MAX),
                          .isShared = field["shared"].flag(),
                          .isExact = field["exact"].flag(),
                          .rows = field["rows"].number(0, INT32_MAX),
                          .capacity = field["capacity"].number(0, INT32_MAX)};
  addPart({.table = spec.tables.size(),
           .row = {field["row_bytes"].number(0)},
           .capacity = table.capacity,
           .isShared = table.isShared},
          table.rows, op);
  addPart({.table = abi::kOneRowEach,
           .row = {table.countBytes * table.countsPerMember},
           .capacity = op.groupSize(),
           .isShared = table.isShared},
          table.isShared ? 1 : op.groupSize(), op);
  spec.tables.push_back(table);
  spec.names.push_back(field["name"].text());
}

/// Peers can write a result only once its header shows that its owner is there.
void layOutDataArea(const Field &field, Op &op) {
  ExchangeSpec &spec = op.exchange;
  if (field.has("direct")) {
    std::vector<Field> flags = field["direct"].list();
    field.require(!spec.tables.empty() && flags.size() == spec.parts.size(),
                  "needs counts, and a flag for each result, to be direct");
    for (size_t i = 0; i < flags.size(); ++i)
      spec.parts[i].isDirect =
          flags[i].flag() && bytesAt(spec.parts[i].resultRun, 1) == 0;
  }
  Layout layout;
  layout.add(op.groupSize() * spec.headerBytes);
  for (abi::ExchangePart &part : spec.parts) {
    op.usesSymmetricScratch |= part.isDirect;
    if (!part.isDirect)
      part.staging = layout.add(part.capacity * bytesAt(part.row, op.maxBatch));
  }
  op.dataBytes = layout.size();
}

} // namespace

void parseExchange(const Field &field, Op &op) {
  ExchangeSpec &spec = op.exchange;
  for (const Field &table : listTables(field))
    (table.has("chunk") ? addFixed : addCounted)(table, op);
  if (spec.hasHeaders())
    spec.headerBytes =
        alignUp(sizeof(abi::ExchangeHeader) +
                    spec.tables.size() * op.groupSize() * sizeof(uint32_t),
                abi::kTensorAlignment);
  op.operandCount = 2 * spec.parts.size();
  layOutDataArea(field, op);
}

abi::EmbeddingTable EmbeddingSpec::describeFor(int member) const {
  abi::EmbeddingTable table = common;
  table.rows = shards[member].rows;
  table.firstRow = shards[member].firstRow;
  table.ownRows = shards[member].ownRows;
  return table;
}

void parseEmbeddings(const Field &field, Op &op, int abiVersion) {
  size_t indexBytes = 0;
  for (const Field &table : listTables(field)) {
    ElementType type = table["type"].elementType();
    table.require(isFloat(type) && type != ElementType::F64,
                  "must be f32, bf16 or f16");
    EmbeddingSpec &spec = op.embeddings.emplace_back();
    spec.common = {.type = static_cast<uint64_t>(type),
                   .rowBytes = table["columns"].number(1) * sizeOf(type),
                   .isMean = table["mean"].flag(),
                   .ids = table["ids"].number(0, INT32_MAX),
                   .idBytes = parseIndexBytes(table["id_type"]),
                   .bags = table["bags"].number(0, INT32_MAX),
                   .lengthBytes = parseIndexBytes(table["length_type"]),
                   .indexOffset = indexBytes};
    size_t ids = spec.common.ids;
    indexBytes += (abiVersion == 1 ? ids + 1 : abi::countIndexWords(ids)) *
                  sizeof(uint32_t);
    for (const Field &shard : table["shards"].list())
      spec.shards.push_back({shard["name"].text(), shard["rows"].number(0),
                             shard["first_row"].number(0),
                             shard["own_rows"].number(0)});
    table.require(spec.shards.size() == op.shards.front().size(),
                  "needs a shard for each member");
  }
  size_t tables = op.embeddings.size();
  field.require(tables != 0, "has no table");
  op.operandCount = op.kind == OpKind::EmbeddingIndex    ? 3 * tables + 1
                    : op.kind == OpKind::EmbeddingUpdate ? 4 * tables + 2
                                                         : 4 * tables;
}

} // namespace commfuse::runtime
