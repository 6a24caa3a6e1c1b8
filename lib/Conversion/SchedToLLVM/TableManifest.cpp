//===- TableManifest.cpp - The manifest's entries for tables --------------===//

#include "HostCode.h"

#include "commfuse/Dialect/CommFuse/Tables.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;

static ShapedType shapedType(Value buffer) {
  return cast<ShapedType>(buffer.getType());
}

static std::string describeElement(Value buffer) {
  return llvm::to_string(shapedType(buffer).getElementType());
}

static std::string getName(StringAttr label, size_t index) {
  return label ? json::fixUTF8(label) : "#" + std::to_string(index);
}

/// One of `parts` equal parts of the dimensions from `dim` on.
static json::Value describePart(Value buffer, int64_t dim, int64_t parts) {
  RankedTensorType largest = getLargestType(buffer);
  return json::Object{
      {"bytes",
       getSizeInBytes(largest.clone(largest.getShape().drop_front(dim))) /
           parts},
      {"varies", ShapedType::isDynamicShape(
                     shapedType(buffer).getShape().drop_front(dim))}};
}

static json::Object describeFixed(const Transfer &table, int64_t members) {
  json::Object fields{{"chunk", describePart(table.input, 0, members)}};
  for (auto [key, buffer, dim] :
       {std::tuple("input_run", table.input, table.how.getSplitDim()),
        {"result_run", table.result, table.how.getConcatDim()}})
    if (getSizeInBytes(buffer) != 0 &&
        !hasContiguousParts(shapedType(buffer), dim))
      fields[key] = describePart(buffer, dim, members);
  return fields;
}

static json::Object describeCounted(const Transfer &table, size_t index) {
  ShapedType input = shapedType(table.input);
  return json::Object{
      {"name", getName(table.how.getLabel(), index)},
      {"row_bytes", getSizeInBytes(input.clone(input.getShape().drop_front()))},
      {"rows", input.getDimSize(0)},
      {"capacity", shapedType(table.result).getDimSize(0)},
      {"exact", table.how.getCounting() == Counting::Exact},
      {"shared", table.isShared()},
      {"count_type", describeElement(table.counts)},
      {"counts_per_member",
       countElements(shapedType(table.counts).getShape().drop_front())}};
}

static json::Value describeShard(EmbeddingAttr how, size_t index, int64_t room,
                                 int64_t member) {
  size_t own = how.getSharding() == Sharding::TableWise ? member : 0;
  int64_t rows = how.getRows().empty() ? room : how.getRows()[own];
  int64_t first = how.getSharding() == Sharding::RowWise
                      ? std::min(member * room, rows)
                      : 0;
  return json::Object{
      {"name", getName(how.getLabels().empty() ? nullptr : how.getLabels()[own],
                       index)},
      {"rows", rows},
      {"first_row", first},
      {"own_rows", std::min(room, rows - first)}};
}

static json::Object describeEmbedding(LaunchOp launch, size_t index) {
  auto how = cast<EmbeddingAttr>(launch.getTablesAttr()[index]);
  bool updates = launch.getKind() == LaunchKind::EmbeddingUpdate;
  ValueRange own = launch.getInputs().drop_front(3 * index);
  Value table = updates ? launch.getOutputs()[index] : own[0];
  Value ids = own[updates ? 0 : 1], lengths = own[updates ? 1 : 2];
  json::Array shards;
  for (int64_t member : llvm::seq(launch.getShardsAttr().getSize()))
    shards.push_back(
        describeShard(how, index, shapedType(table).getDimSize(0), member));
  return json::Object{{"type", describeElement(table)},
                      {"columns", shapedType(table).getDimSize(1)},
                      {"mean", how.getMean()},
                      {"ids", shapedType(ids).getNumElements()},
                      {"id_type", describeElement(ids)},
                      {"bags", shapedType(lengths).getNumElements()},
                      {"length_type", describeElement(lengths)},
                      {"shards", std::move(shards)}};
}

json::Array mlir::commfuse::describeTables(LaunchOp launch) {
  json::Array tables;
  if (launch.getKind() != LaunchKind::AllToAllV) {
    for (size_t index : llvm::seq(launch.getTablesAttr().size()))
      tables.push_back(describeEmbedding(launch, index));
    return tables;
  }
  for (const Transfer &table : getTransfers(
           launch.getTablesAttr(), launch.getInputs(), launch.getOutputs()))
    tables.push_back(
        table.counts ? describeCounted(table, tables.size())
                     : describeFixed(table, launch.getGroupsAttr().getSize()));
  return tables;
}
