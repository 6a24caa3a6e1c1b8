//===- Manifest.cpp - Parse and validate a manifest -----------------------===//

#include "core/Manifest.h"

#include "commfuse-rt/ProgramAbi.h"
#include "core/Field.h"

#include <algorithm>
#include <climits>
#include <numeric>

namespace commfuse::runtime {
namespace {

// These are in the order of their enums.
constexpr std::string_view kOpNames[] = {"gemm",
                                         "all_gather",
                                         "all_to_all",
                                         "reduce_scatter",
                                         "all_reduce",
                                         "all_gather_gemm",
                                         "gemm_reduce_scatter",
                                         "copy",
                                         "kernel",
                                         "wait",
                                         "all_to_all_v",
                                         "embedding_lookup",
                                         "embedding_index",
                                         "embedding_update"};
constexpr std::string_view kAlgorithmNames[] = {"library", "push", "one_shot",
                                                "two_shot", "multimem"};
constexpr std::string_view kReductionNames[] = {"sum", "avg", "min", "max"};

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
  function.updatedInto.resize(function.arguments.size());
  for (size_t index = 0; const Field &result : field["results"].list()) {
    if (result.has("updates")) {
      size_t argument = result["updates"].number(0);
      result.require(argument < function.arguments.size() &&
                         function.arguments[argument] ==
                             function.results[index],
                     "must be like the argument that it updates");
      function.updatedInto[argument] = index;
    }
    ++index;
  }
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
          source == Source::Weight || field.has("gemm")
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

Groups parseGroups(const Field &field, int ranks, bool mayBeAlone = false) {
  Groups groups;
  Group listed;
  for (const Field &members : field.list()) {
    Group &group = groups.emplace_back();
    for (const Field &member : members.list())
      group.push_back(member.number(0, ranks - 1));
    field.require(group.size() >= (mayBeAlone ? 1U : 2U) &&
                      group.size() == groups.front().size(),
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
  gemms.require(op.kind == OpKind::Gemm ? op.gemms.size() == 1
                                        : !op.gemms.empty(),
                "has the wrong length");
  const GemmShape &first = op.gemms.front();
  for (GemmShape &gemm : std::span(op.gemms).subspan(1)) {
    gemm.accumulates = op.kind == OpKind::GemmReduceScatter;
    bool isAlike = gemm.m == first.m && gemm.inputType == first.inputType;
    if (gemm.accumulates)
      gemms.require(isAlike && gemm.n == first.n && !gemm.hasBias &&
                        gemm.resultType == first.resultType,
                    "must share their result");
    else
      gemms.require(isAlike && gemm.k == first.k, "must share their lhs");
  }
  if (forGpu && field.has("kernel"))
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

Run parseRun(const Field &field, const Op &op) {
  bool varies = field["varies"].flag();
  size_t elements = field["elements"].multipleOf(varies ? op.maxBatch : 1);
  field.require(op.chunkElements / (varies ? 1 : op.maxBatch) % elements == 0,
                "does not divide a chunk");
  return {elements, varies};
}

void parseAllReduce(const Field &field, Op &op) {
  op.algorithm = field["algorithm"].choice<Algorithm>(kAlgorithmNames);
  op.isRequired = field.flagOrFalse("required");
  op.hasNorm = field.flagOrFalse("norm");
  for (const Field &part : field["parts"].list())
    op.parts.push_back(part.multipleOf(op.maxBatch));
  field.require(std::reduce(op.parts.begin(), op.parts.end()) ==
                    op.chunkElements,
                "has parts that do not add up to its chunk");
  field.require(!op.hasNorm || op.parts.size() == 1,
                "has a norm and several parts");
  op.operandCount = op.hasNorm ? 5 : 2 * op.parts.size();
}

void parseCollectivePayload(const Field &field, Op &op) {
  op.type = field["type"].elementType();
  op.chunkElements = field["chunk_elements"].multipleOf(op.maxBatch);
  op.isAsync = field.flagOrFalse("async");
  op.operandCount = 2;
  // Where a tensor holds one chunk, runs make no difference.
  if (field.has("input_run") && op.scatters())
    op.inputRun = parseRun(field["input_run"], op);
  if (field.has("result_run") && op.joins())
    op.resultRun = parseRun(field["result_run"], op);
  if (op.kind == OpKind::AllReduce)
    parseAllReduce(field, op);
}

void parseCollectiveKernels(const Field &field, Op &op) {
  if (op.hasNorm)
    op.normAlone = parseKernel(field["norm_alone"]);
  if (op.groupSize() > abi::kMaxChannelMembers)
    return;
  op.kernel = parseKernel(field["kernel"]);
  op.channel = field["channel"].text();
  op.dataBytes = field["data_bytes"].number(0);
  op.prefersKernel = field.flagOrFalse("peer");
  op.usesSymmetricScratch = field.flagOrFalse("symmetric_scratch");
  if (op.algorithm == Algorithm::Multimem)
    op.withoutMulticast = parseKernel(field["without_multicast"]);
}

void parseFusedKernels(const Field &field, Op &op) {
  op.dataBytes = op.chunkBytes() * op.groupSize();
  if (!op.kernel) {
    op.operandCount = 2;
    op.channel = "exchange";
    if (op.groupSize() <= abi::kMaxChannelMembers)
      op.collect = parseKernel(field["collect"]);
    return;
  }
  field.require(op.groupSize() <= abi::kMaxChannelMembers, "fuses more than ",
                abi::kMaxChannelMembers, " ranks");
  op.prefersKernel = true;
  if (op.kind == OpKind::AllGatherGemm)
    op.acquire = parseKernel(field["acquire"]);
  if (op.kind == OpKind::GemmReduceScatter || op.returnsGathered)
    op.collect = parseKernel(field["collect"]);
}

void parseCommunication(const Field &field, const Manifest &manifest, Op &op) {
  op.groups = parseGroups(field["groups"], manifest.ranks);
  bool fused =
      op.kind == OpKind::AllGatherGemm || op.kind == OpKind::GemmReduceScatter;
  if (fused)
    parseFusedPayload(field, manifest.forGpu, op);
  else
    parseCollectivePayload(field, op);
  // Throws if the whole group's chunks are absurd.
  multiplySizes(op.chunkBytes(), op.groupSize());
  if (!op.joins())
    op.reduction = field["reduction"].choice<Reduction>(kReductionNames);
  field.require(op.reduction != Reduction::Avg || isFloat(op.type),
                "averages integers");

  field.require(manifest.forGpu || !op.hasNorm,
                "has a norm, which is only for cuda programs");
  if (manifest.forGpu)
    (fused ? parseFusedKernels : parseCollectiveKernels)(field, op);
}

void parseTableOp(const Field &field, const Manifest &manifest, Op &op) {
  bool exchanges = op.kind == OpKind::AllToAllV;
  (exchanges ? op.groups : op.shards) =
      parseGroups(field[exchanges ? "groups" : "shards"], manifest.ranks,
                  /*mayBeAlone=*/true);
  if (exchanges)
    parseExchange(field, op);
  else
    parseEmbeddings(field, op, manifest.abiVersion);
  op.isAsync = field.flagOrFalse("async");
  if (!manifest.forGpu)
    return;
  for (const char *key : {"spill", "count", "pack", "unpack"})
    if (field.has(key))
      op.tableKernels[key] = parseKernel(field[key]);
  if (exchanges && op.groupSize() > abi::kMaxChannelMembers)
    return;
  op.kernel = parseKernel(field["kernel"]);
  if (exchanges) {
    op.channel = field["channel"].text();
    op.prefersKernel = field.flagOrFalse("peer");
  }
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
    op.operandCount = field["operands"].number(0, kMaxKernelParameters);
  } else if (op.kind == OpKind::Wait) {
    op.awaited = field["op"].number(0);
  } else if (op.isTableOp()) {
    parseTableOp(field, manifest, op);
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

std::string Membership::describeOthers() const {
  std::string text;
  for (int peer : members)
    if (peer != members[index])
      text += concat(text.empty() ? "" : " or ", "rank ", peer);
  return text;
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

const KernelSpec &Op::tableKernel(const char *key) const {
  auto found = tableKernels.find(key);
  if (found == tableKernels.end())
    fail(describe(), " has no kernel '", key, "'");
  return found->second;
}

size_t Manifest::scratchBytes() const {
  size_t bytes = 0;
  for (const FunctionSpec &function : functions)
    bytes = std::max(bytes, function.scratchBytes);
  return bytes;
}

Manifest Manifest::parse(std::string_view text) {
  auto json = Field::Json::parse(text, nullptr, /*allow_exceptions=*/false);
  Field root(json, "manifest");
  root.require(json.is_object(), "is not a JSON object");
  if (size_t version = root["abi_version"].number(1); version > abi::kVersion)
    fail("it needs ABI version ", version, ", and this runtime has version ",
         abi::kVersion);

  Manifest manifest;
  manifest.abiVersion = root["abi_version"].number(1);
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
  for (const Op &op : manifest.ops)
    if (op.kind == OpKind::Wait && (op.awaited >= manifest.ops.size() ||
                                    !manifest.ops[op.awaited].isAsync))
      fail("manifest.ops[", op.index, "] waits for an op that is not async");
  return manifest;
}

} // namespace commfuse::runtime
