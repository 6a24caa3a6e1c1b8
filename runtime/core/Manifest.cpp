//===- Manifest.cpp - Parse and validate a manifest -----------------------===//

#include "core/Manifest.h"

#include "commfuse-rt/ProgramAbi.h"

#include <algorithm>
#include <climits>
#include <nlohmann/json.hpp>
#include <numeric>

namespace commfuse::runtime {
namespace {

using Json = nlohmann::json;

// Both are in the order of their enums.
constexpr std::string_view kOpNames[] = {
    "gemm",       "all_gather",      "all_to_all",          "reduce_scatter",
    "all_reduce", "all_gather_gemm", "gemm_reduce_scatter", "copy",
    "kernel"};
constexpr std::string_view kReductionNames[] = {"sum", "avg", "min", "max"};

/// A JSON value that knows its path, so that every error can name it.
class Field {
public:
  Field(const Json &value, std::string path)
      : value(&value), path(std::move(path)) {}

  template <typename... Parts>
  void require(bool condition, const Parts &...what) const {
    if (!condition)
      fail(path, " ", what...);
  }

  bool has(const char *key) const { return value->contains(key); }

  Field operator[](const char *key) const {
    require(has(key), "has no '", key, "'");
    return {value->at(key), path + "." + key};
  }

  std::vector<Field> list() const {
    require(value->is_array(), "must be a list");
    std::vector<Field> fields;
    for (const Json &element : *value)
      fields.emplace_back(element, concat(path, "[", fields.size(), "]"));
    return fields;
  }

  std::string text() const {
    require(value->is_string(), "must be a string");
    return *value;
  }

  bool flag() const {
    require(value->is_boolean(), "must be true or false");
    return *value;
  }

  bool flagOrFalse(const char *key) const {
    return has(key) && (*this)[key].flag();
  }

  /// A size that varies with the batch.
  size_t multipleOf(size_t maxBatch) const {
    require(number(1) % maxBatch == 0, "must be a multiple of max_batch");
    return *value;
  }

  size_t number(size_t least, size_t most = kMaxBytes) const {
    require(value->is_number_unsigned() && value->get<size_t>() >= least &&
                value->get<size_t>() <= most,
            "must be a whole number from ", least, " to ", most);
    return *value;
  }

  template <typename Enum, typename Table, typename Name = std::identity>
  Enum choice(const Table &table, Name name = {}) const {
    auto found = std::ranges::find(table, text(), name);
    require(found != std::end(table), "has the unknown value '", text(), "'");
    return static_cast<Enum>(found - std::begin(table));
  }

  ElementType elementType() const {
    return choice<ElementType>(kElementTypes, &ElementTypeInfo::name);
  }

private:
  const Json *value;
  std::string path;
};

int64_t parseMaxBatch(const Field &field) {
  return field.has("max_batch") ? field["max_batch"].number(1, INT_MAX) : 1;
}

std::vector<VaryingType> parseTensorTypes(const Field &field,
                                          int64_t maxBatch) {
  std::vector<VaryingType> types;
  for (const Field &entry : field.list()) {
    VaryingType &type = types.emplace_back();
    type.largest.element = entry["type"].elementType();
    std::vector<Field> extents = entry["shape"].list();
    for (const Field &extent : extents)
      type.largest.shape.push_back(extent.number(0));
    // Throws if the size is absurd.
    type.largest.bytes();
    type.maxBatch = maxBatch;
    if (entry.has("batch_dim")) {
      entry.require(!extents.empty(), "has no dimension to vary");
      type.batchDim = entry["batch_dim"].number(0, extents.size() - 1);
      extents[type.batchDim].multipleOf(maxBatch);
    }
  }
  return types;
}

FunctionSpec parseFunction(const Field &field) {
  int64_t maxBatch = parseMaxBatch(field);
  FunctionSpec function{field["name"].text(),
                        field["symbol"].text(),
                        parseTensorTypes(field["arguments"], maxBatch),
                        parseTensorTypes(field["results"], maxBatch),
                        maxBatch,
                        field["scratch_bytes"].number(0)};
  field.require(
      maxBatch == 1 ||
          std::ranges::any_of(function.arguments, &VaryingType::varies) ||
          std::ranges::any_of(function.results, &VaryingType::varies),
      "has no tensor that gives its batch");
  return function;
}

std::array<unsigned, 3> parseExtents(const Field &field) {
  std::vector<Field> extents = field.list();
  field.require(extents.size() == 3, "must hold three numbers");
  std::array<unsigned, 3> result;
  for (int axis = 0; axis < 3; ++axis)
    result[axis] = extents[axis].number(1, INT_MAX);
  return result;
}

KernelSpec parseKernel(const Field &field) {
  return {field["name"].text(), parseExtents(field["grid"]),
          parseExtents(field["block"]),
          static_cast<unsigned>(field["shared_bytes"].number(0, INT_MAX))};
}

TensorMapSpec parseTensorMap(const Field &field, const Op &op) {
  using Source = TensorMapSpec::Source;
  constexpr std::string_view kSources[] = {"lhs", "gathered", "weight"};
  constexpr size_t kMaxBoxExtent = 256;
  Source source = field["source"].choice<Source>(kSources);
  field.require(source != Source::Gathered || op.kind == OpKind::AllGatherGemm,
                "reads a gathered value, which its op lacks");
  bool varies = field.flagOrFalse("varies");
  return {source,
          source == Source::Weight
              ? field["gemm"].number(0, op.gemms.size() - 1)
              : 0,
          field["matrices"].number(1),
          field["rows"].multipleOf(varies ? op.maxBatch : 1),
          field["columns"].number(1),
          static_cast<uint32_t>(field["box_rows"].number(1, kMaxBoxExtent)),
          static_cast<uint32_t>(field["box_columns"].number(1, kMaxBoxExtent)),
          varies};
}

KernelSpec parseGemmKernel(const Field &field, const Op &op) {
  constexpr size_t kMaxCluster = 8;
  KernelSpec kernel = parseKernel(field);
  if (field.has("cluster"))
    kernel.cluster = field["cluster"].number(1, kMaxCluster);
  field.require(kernel.grid[0] % kernel.cluster == 0,
                "has a grid that is no multiple of its cluster");
  if (field.has("tensor_maps"))
    for (const Field &map : field["tensor_maps"].list())
      kernel.tensorMaps.push_back(parseTensorMap(map, op));
  return kernel;
}

ElementType parseGemmType(const Field &field) {
  ElementType type = field.elementType();
  field.require(isFloat(type) && type != ElementType::F64,
                "must be f32, bf16 or f16");
  return type;
}

GemmShape parseGemm(const Field &field, int64_t maxBatch) {
  GemmShape shape;
  shape.m = field["m"].multipleOf(maxBatch);
  shape.n = field["n"].number(1);
  shape.k = field["k"].number(1);
  shape.inputType = parseGemmType(field["input_type"]);
  shape.resultType = parseGemmType(field["result_type"]);
  shape.transposed = field["transposed"].flag();
  shape.hasBias = field["bias"].flag();
  // Throws if any of the three matrices is absurd.
  multiplySizes(shape.m, shape.n);
  multiplySizes(shape.k, std::max(shape.m, shape.n));
  return shape;
}

Groups parseGroups(const Field &field, int ranks) {
  Groups groups;
  Group listed;
  for (const Field &members : field.list()) {
    Group &group = groups.emplace_back();
    for (const Field &member : members.list())
      group.push_back(member.number(0, ranks - 1));
    field.require(group.size() >= 2 && group.size() == groups.front().size(),
                  "must be equally long, with two or more ranks each");
    listed.insert(listed.end(), group.begin(), group.end());
  }
  Group everyRank(ranks);
  std::iota(everyRank.begin(), everyRank.end(), 0);
  std::ranges::sort(listed);
  field.require(listed == everyRank, "must hold every rank once");
  return groups;
}

void parseGemms(const Field &field, bool forGpu, Op &op) {
  Field gemms = field["gemms"];
  for (const Field &gemm : gemms.list()) {
    op.gemms.push_back(parseGemm(gemm, op.maxBatch));
    op.hasEpilogue |= gemm.flagOrFalse("epilogue");
  }
  gemms.require(op.kind == OpKind::AllGatherGemm ? !op.gemms.empty()
                                                 : op.gemms.size() == 1,
                "has the wrong length");
  const GemmShape &first = op.gemms.front();
  for (const GemmShape &gemm : op.gemms)
    gemms.require(gemm.m == first.m && gemm.k == first.k &&
                      gemm.inputType == first.inputType,
                  "must share their lhs");
  if (forGpu && (op.communicates() || field.has("kernel")))
    op.kernel = parseGemmKernel(field["kernel"], op);
  field.require(op.kernel || !op.hasEpilogue, "has an epilogue but no kernel");
}

void parseFusedPayload(const Field &field, bool forGpu, Op &op) {
  parseGemms(field, forGpu, op);
  const GemmShape &shape = op.gemms.front();
  field.require(shape.m / op.maxBatch % op.groupSize() == 0,
                "has rows that do not divide among a group");
  bool gathers = op.kind == OpKind::AllGatherGemm;
  op.type = gathers ? shape.inputType : shape.resultType;
  op.chunkElements = shape.m / op.groupSize() * (gathers ? shape.k : shape.n);
  op.returnsGathered = gathers && field["returns_gathered"].flag();
}

void parseCommunication(const Field &field, const Manifest &manifest, Op &op) {
  op.groups = parseGroups(field["groups"], manifest.ranks);
  if (op.kind == OpKind::AllGatherGemm ||
      op.kind == OpKind::GemmReduceScatter) {
    parseFusedPayload(field, manifest.forGpu, op);
  } else {
    op.type = field["type"].elementType();
    op.chunkElements = field["chunk_elements"].multipleOf(op.maxBatch);
  }
  // Throws if the whole group's chunks are absurd.
  multiplySizes(op.chunkBytes(), op.groupSize());
  if (!op.joins())
    op.reduction = field["reduction"].choice<Reduction>(kReductionNames);
  field.require(op.reduction != Reduction::Avg || isFloat(op.type),
                "averages integers");

  if (!manifest.forGpu)
    return;
  if (op.groupSize() > abi::kMaxChannelMembers) {
    field.require(!op.isFused(), "fuses more than ", abi::kMaxChannelMembers,
                  " ranks");
    return;
  }
  if (op.kind != OpKind::GemmReduceScatter)
    op.acquire = parseKernel(field["acquire"]);
  if (op.kind != OpKind::AllGatherGemm || op.returnsGathered)
    op.collect = parseKernel(field["collect"]);
}

Op parseOp(const Field &field, const Manifest &manifest) {
  Op op;
  op.index = manifest.ops.size();
  op.kind = field["kind"].choice<OpKind>(kOpNames);
  op.location = field["location"].text();
  op.maxBatch = parseMaxBatch(field);
  field.require(manifest.forGpu ||
                    (op.kind != OpKind::Copy && op.kind != OpKind::Kernel),
                "is only for cuda programs");
  if (op.kind == OpKind::Gemm) {
    parseGemms(field, manifest.forGpu, op);
  } else if (op.kind == OpKind::Copy) {
    op.copyBytes = field["bytes"].multipleOf(op.maxBatch);
  } else if (op.kind == OpKind::Kernel) {
    constexpr size_t kMaxKernelParameters = 512;
    op.kernel = parseKernel(field["kernel"]);
    op.kernelOperands = field["operands"].number(0, kMaxKernelParameters);
  } else {
    parseCommunication(field, manifest, op);
  }
  return op;
}

} // namespace

Membership::Membership(const Groups &groups, int rank) {
  for (const Group &group : groups) {
    if (auto found = std::ranges::find(group, rank); found != group.end()) {
      members = group;
      index = found - group.begin();
      return;
    }
    ++groupIndex;
  }
  fail("rank ", rank, " is in no group");
}

bool Op::scatters() const {
  return kind == OpKind::AllToAll || kind == OpKind::ReduceScatter ||
         kind == OpKind::GemmReduceScatter;
}

bool Op::joins() const {
  return kind == OpKind::AllGather || kind == OpKind::AllToAll ||
         kind == OpKind::AllGatherGemm;
}

std::string Op::describe() const {
  return concat(kOpNames[static_cast<int>(kind)], " at ", location);
}

size_t Manifest::scratchBytes() const {
  size_t bytes = 0;
  for (const FunctionSpec &function : functions)
    bytes = std::max(bytes, function.scratchBytes);
  return bytes;
}

Manifest Manifest::parse(std::string_view text) {
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  Field root(json, "manifest");
  root.require(json.is_object(), "is not a JSON object");
  if (size_t version = root["abi_version"].number(1); version > abi::kVersion)
    fail("it needs ABI version ", version, ", and this runtime has version ",
         abi::kVersion);

  Manifest manifest;
  constexpr std::string_view kDevices[] = {"cpu", "cuda"};
  manifest.forGpu = root["device"].choice<bool>(kDevices);
  manifest.ranks = root["ranks"].number(1, abi::kMaxRanks);
  manifest.target = root["target"].text();
  manifest.planHash = root["plan_hash"].text();
  manifest.hostCpu = root["host_cpu"].text();
  manifest.constantsBytes = root["constants_bytes"].number(0);
  if (root.has("ptx_arch"))
    manifest.ptxArch = root["ptx_arch"].text();
  if (root.has("cubin_arch"))
    manifest.cubinArch = root["cubin_arch"].text();
  for (const Field &function : root["functions"].list())
    manifest.functions.push_back(parseFunction(function));
  for (const Field &op : root["ops"].list())
    manifest.ops.push_back(parseOp(op, manifest));
  return manifest;
}

} // namespace commfuse::runtime
