//===- Manifest.cpp - Host code as docs/program-format.md describes it ----===//

#include "HostCode.h"

#include "commfuse/Conversion/Passes.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;

static int64_t getBytes(Value buffer) {
  return getSizeInBytes(cast<ShapedType>(buffer.getType()));
}

static json::Object describeKernel(Attribute attribute) {
  auto kernel = cast<KernelAttr>(attribute);
  return json::Object{{"name", kernel.getSymbol().str()},
                      {"grid", {kernel.getBlocks(), 1, 1}},
                      {"block", {kernel.getThreads(), 1, 1}},
                      {"shared_bytes", kernel.getSharedBytes()}};
}

static json::Array describeGemms(LaunchOp launch) {
  json::Array gemms;
  for (auto [index, product] : llvm::enumerate(launch.getProductList())) {
    json::Object gemm{{"m", product.getM()},
                      {"n", product.getN()},
                      {"k", product.getK()},
                      {"input_type", llvm::to_string(product.getInputType())},
                      {"result_type", llvm::to_string(product.getResultType())},
                      {"transposed", product.getTransposed()},
                      {"bias", product.getBias()}};
    if (ArrayAttr kernels = launch.getKernelsAttr())
      gemm["kernel"] = describeKernel(kernels[index]);
    gemms.push_back(std::move(gemm));
  }
  return gemms;
}

static json::Object describeLaunch(LaunchOp launch) {
  json::Object op{
      {"kind", stringifyLaunchKind(launch.getKind())},
      {"location", json::fixUTF8(describeLocation(launch.getLoc()))}};
  if (GroupsAttr groups = launch.getGroupsAttr()) {
    json::Array lists;
    for (int64_t index : llvm::seq(groups.getNumGroups()))
      lists.push_back(json::Array(groups.getGroup(index)));
    op["groups"] = std::move(lists);
  }
  if (launch.getReduction())
    op["reduction"] = stringifyReduction(*launch.getReduction());
  if (launch.getAcquire())
    op["acquire"] = describeKernel(launch.getAcquireAttr());
  if (launch.getCollect())
    op["collect"] = describeKernel(launch.getCollectAttr());

  switch (launch.getKind()) {
  case LaunchKind::AllGatherGemm:
    op["returns_gathered"] = launch.returnsGathered();
    [[fallthrough]];
  case LaunchKind::Gemm:
  case LaunchKind::GemmReduceScatter:
    op["gemms"] = describeGemms(launch);
    break;
  case LaunchKind::AllGather:
  case LaunchKind::ReduceScatter:
  case LaunchKind::AllReduce:
  case LaunchKind::AllToAll:
    op["type"] = llvm::to_string(launch.getChunkType().getElementType());
    op["chunk_elements"] = launch.getChunkType().getNumElements();
    break;
  case LaunchKind::Copy:
    op["bytes"] = getBytes(launch.getInputs()[0]);
    break;
  case LaunchKind::Kernel:
    op["kernel"] = describeKernel(launch.getKernelsAttr()[0]);
    op["operands"] = launch.getNumOperands();
    break;
  }
  return op;
}

static json::Object describeFunction(func::FuncOp function, size_t index) {
  // The arguments end with the scratch and the constant arena.
  auto arenas = function.getArguments().take_back(2);
  json::Array arguments, results;
  for (BlockArgument buffer : function.getArguments().drop_back(2)) {
    auto type = cast<MemRefType>(buffer.getType());
    bool isResult = static_cast<bool>(
        function.getArgAttr(buffer.getArgNumber(), kResultArgumentAttr));
    (isResult ? results : arguments)
        .push_back(
            json::Object{{"type", llvm::to_string(type.getElementType())},
                         {"shape", json::Array(type.getShape())}});
  }
  return json::Object{{"name", json::fixUTF8(function.getName())},
                      {"symbol", getEntrySymbol(index)},
                      {"arguments", std::move(arguments)},
                      {"results", std::move(results)},
                      {"scratch_bytes", getBytes(arenas.front())}};
}

json::Object mlir::commfuse::describeHostCode(ModuleOp module) {
  json::Array functions, ops;
  for (auto [index, function] : llvm::enumerate(module.getOps<func::FuncOp>()))
    functions.push_back(describeFunction(function, index));
  for (LaunchOp launch : getLaunches(module))
    ops.push_back(describeLaunch(launch));
  auto constants = module.lookupSymbol<memref::GlobalOp>(abi::kConstantsSymbol);
  return json::Object{
      {"functions", std::move(functions)},
      {"ops", std::move(ops)},
      {"constants_bytes", constants ? getSizeInBytes(constants.getType()) : 0}};
}
