//===- Manifest.cpp - Host code as docs/program-format.md describes it ----===//

#include "HostCode.h"

#include "commfuse/Conversion/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;

static json::Value describeTensorMap(TensorMapAttr map) {
  return json::Object{
      {"source", map.getSource().str()},    {"gemm", map.getGemm()},
      {"matrices", map.getMatrices()},      {"rows", map.getRows()},
      {"columns", map.getColumns()},        {"box_rows", map.getBoxRows()},
      {"box_columns", map.getBoxColumns()}, {"varies", map.getVaries()}};
}

static json::Object describeKernel(KernelAttr kernel) {
  json::Object fields{{"name", kernel.getSymbol().str()},
                      {"grid", {kernel.getBlocks(), 1, 1}},
                      {"block", {kernel.getThreads(), 1, 1}},
                      {"shared_bytes", kernel.getSharedBytes()}};
  if (kernel.getCluster() > 1)
    fields["cluster"] = kernel.getCluster();
  if (ArrayAttr maps = kernel.getTensorMaps())
    fields["tensor_maps"] = json::Array(
        llvm::map_range(maps.getAsRange<TensorMapAttr>(), describeTensorMap));
  return fields;
}

static json::Value describeGemm(ProductAttr product) {
  json::Object gemm{{"m", product.getM()},
                    {"n", product.getN()},
                    {"k", product.getK()},
                    {"input_type", llvm::to_string(product.getInputType())},
                    {"result_type", llvm::to_string(product.getOutputType())},
                    {"transposed", product.getTransposed()},
                    {"bias", product.getBias()}};
  if (product.getEpilogue())
    gemm["epilogue"] = true;
  return gemm;
}

/// `starts` has the place in the table of each token's launch.
static json::Object describeLaunch(LaunchOp launch,
                                   const DenseMap<int64_t, int64_t> &starts) {
  json::Object op{
      {"kind", stringifyLaunchKind(launch.getKind())},
      {"location", json::fixUTF8(describeLocation(launch.getLoc()))}};
  for (auto [key, groups] : {std::pair("groups", launch.getGroupsAttr()),
                             {"shards", launch.getShardsAttr()}}) {
    if (!groups)
      continue;
    json::Array lists;
    for (int64_t index : llvm::seq(groups.getNumGroups()))
      lists.push_back(json::Array(groups.getGroup(index)));
    op[key] = std::move(lists);
  }
  if (launch.getReduction())
    op["reduction"] = stringifyReduction(*launch.getReduction());
  if (launch.getVaries())
    op["max_batch"] = getMaxBatch(launch);
  for (auto [key, kernel] :
       {std::pair("kernel", launch.getKernelAttr()),
        {"acquire", launch.getAcquireAttr()},
        {"collect", launch.getCollectAttr()},
        {"norm_alone", launch.getNormAloneAttr()},
        {"without_multicast", launch.getWithoutMulticastAttr()}})
    if (kernel)
      op[key] = describeKernel(kernel);
  for (auto [key, run] : {std::pair("input_run", launch.getInputRunAttr()),
                          {"result_run", launch.getResultRunAttr()}})
    if (run)
      op[key] = json::Object{{"elements", run.getElements()},
                             {"varies", run.getVaries()}};
  ChannelAttr channel = launch.getChannelAttr();
  if (channel) {
    op["channel"] = channel.getFamily().str();
    op["data_bytes"] = channel.getDataBytes();
  }
  for (auto [key, isSet] :
       {std::pair("peer", launch.getPeer()),
        {"required", launch.getRequired()},
        {"norm", launch.getNorm().has_value()},
        {"async", launch.getToken().has_value()},
        {"symmetric_scratch", channel && channel.getSymmetricScratch()}})
    if (isSet)
      op[key] = true;

  switch (launch.getKind()) {
  case LaunchKind::AllGatherGemm:
    op["returns_gathered"] = launch.returnsGathered();
    [[fallthrough]];
  case LaunchKind::Gemm:
  case LaunchKind::GemmReduceScatter:
    op["gemms"] =
        json::Array(llvm::map_to_vector(launch.getProductList(), describeGemm));
    break;
  case LaunchKind::AllReduce:
    op["parts"] = json::Array(*launch.getParts());
    op["algorithm"] =
        stringifyAlgorithm(launch.getAlgorithms()->getChoices().front());
    [[fallthrough]];
  case LaunchKind::AllGather:
  case LaunchKind::ReduceScatter:
  case LaunchKind::AllToAll:
    op["type"] = llvm::to_string(launch.getChunkType().getElementType());
    op["chunk_elements"] = launch.getChunkType().getNumElements();
    break;
  case LaunchKind::Copy:
    op["bytes"] = getSizeInBytes(launch.getChunkType());
    break;
  case LaunchKind::Kernel:
    op["operands"] = launch.getNumOperands();
    break;
  case LaunchKind::AllToAllV:
  case LaunchKind::EmbeddingLookup:
  case LaunchKind::EmbeddingIndex:
  case LaunchKind::EmbeddingUpdate:
    // The runtime lays out their data area.
    op.erase("data_bytes");
    op["tables"] = describeTables(launch);
    if (launch.getDirect())
      op["direct"] = json::Array(*launch.getDirect());
    if (DictionaryAttr kernels = launch.getTableKernelsAttr())
      for (NamedAttribute kernel : kernels)
        op[kernel.getName().str()] =
            describeKernel(cast<KernelAttr>(kernel.getValue()));
    break;
  case LaunchKind::Wait:
    op.erase("async");
    op.erase("max_batch");
    op["op"] = starts.lookup(*launch.getToken());
    break;
  }
  return op;
}

static json::Object describeTensor(Value buffer) {
  RankedTensorType largest = getLargestType(buffer);
  json::Object tensor{{"type", llvm::to_string(largest.getElementType())},
                      {"shape", json::Array(largest.getShape())}};
  if (varies(buffer))
    tensor["batch_dim"] = getDynamicDim(cast<ShapedType>(buffer.getType()));
  return tensor;
}

static json::Object describeFunction(func::FuncOp function, size_t index) {
  // The arguments end with the scratch and the constant arena.
  auto arenas = function.getArguments().take_back(2);
  json::Array arguments, results;
  for (BlockArgument buffer : function.getArguments().drop_back(2)) {
    Attribute mark =
        function.getArgAttr(buffer.getArgNumber(), kResultArgumentAttr);
    json::Object tensor = describeTensor(buffer);
    if (auto updated = dyn_cast_if_present<IntegerAttr>(mark))
      tensor["updates"] = updated.getInt();
    (mark ? results : arguments).push_back(std::move(tensor));
  }
  json::Object fields{{"name", json::fixUTF8(function.getName())},
                      {"symbol", getEntrySymbol(index)},
                      {"arguments", std::move(arguments)},
                      {"results", std::move(results)},
                      {"scratch_bytes", getSizeInBytes(arenas.front())}};
  if (function->hasAttr(kMaxBatchAttr))
    fields["max_batch"] = getMaxBatch(function);
  return fields;
}

json::Object mlir::commfuse::describeHostCode(ModuleOp module) {
  json::Array functions, ops;
  for (auto [index, function] : llvm::enumerate(module.getOps<func::FuncOp>()))
    functions.push_back(describeFunction(function, index));
  DenseMap<int64_t, int64_t> starts;
  for (LaunchOp launch : getLaunches(module)) {
    if (launch.getToken())
      starts.try_emplace(*launch.getToken(), ops.size());
    ops.push_back(describeLaunch(launch, starts));
  }
  auto constants = module.lookupSymbol<memref::GlobalOp>(abi::kConstantsSymbol);
  return json::Object{
      {"functions", std::move(functions)},
      {"ops", std::move(ops)},
      {"constants_bytes", constants ? getSizeInBytes(constants.getType()) : 0}};
}
