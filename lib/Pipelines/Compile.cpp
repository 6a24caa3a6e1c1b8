//===- Compile.cpp - From a module to program.so --------------------------===//

#include "commfuse/Pipelines/Compile.h"
#include "CodeGen.h"

#include "commfuse/Conversion/Passes.h"
#include "commfuse/CostModel/Tiles.h"
#include "commfuse/Dialect/CommFuse.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SHA256.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace mlir;
using namespace mlir::commfuse;

static LogicalResult run(Operation *op,
                         function_ref<void(OpPassManager &)> build) {
  PassManager pm(op->getName());
  build(pm);
  return pm.run(op);
}

static FailureOr<TargetProfile> loadProfile(StringRef target, Device device,
                                            Location loc) {
  llvm::Expected<TargetProfile> profile = TargetProfile::load(target);
  if (!profile)
    return emitError(loc) << toString(profile.takeError());
  if (device == Device::Cuda && !profile->isGpu())
    return emitError(loc) << "target '" << profile->name
                          << "' is a CPU, so it cannot be compiled for a GPU";
  return std::move(*profile);
}

/// Takes the kernels out of `module`. The PTX is empty if there are none.
static FailureOr<KernelCode> extractKernels(ModuleOp module) {
  auto found = module.getOps<gpu::GPUModuleOp>();
  if (found.empty())
    return KernelCode();
  gpu::GPUModuleOp kernels = *found.begin();
  StringRef arch = getPtxArch(kernels);
  if (failed(run(kernels, buildKernelPipeline)))
    return failure();
  FailureOr<std::string> ptx = emitPtx(kernels, arch);
  kernels.erase();
  if (failed(ptx))
    return failure();
  return KernelCode{std::move(*ptx), arch.str()};
}

static std::string hashPlan(ModuleOp module) {
  return llvm::toHex(
      llvm::SHA256::hash(llvm::arrayRefFromStringRef(llvm::to_string(module))),
      /*LowerCase=*/true);
}

static std::string listTiles(ModuleOp module, const TargetProfile &profile) {
  SmallVector<ProductAttr> products;
  module.walk(
      [&](LaunchOp launch) { products.append(launch.getProductList()); });
  std::string lines;
  for (TileAttr tile : getTiles(module.getContext(), profile, products)) {
    std::string text = llvm::to_string(tile);
    lines += text.substr(text.find('<')) + "\n";
  }
  return lines;
}

FailureOr<std::string> mlir::commfuse::compile(ModuleOp module, Device device,
                                               const Choices &choices,
                                               Artifact artifact) {
  Location nowhere = UnknownLoc::get(module.getContext());
  FailureOr<TargetProfile> profile =
      loadProfile(choices.target, device, nowhere);
  if (failed(profile))
    return failure();
  bool forGpu = device == Device::Cuda;
  std::string source = llvm::to_string(module);
  if (failed(
          run(module, [&](auto &pm) { buildOptimizePipeline(pm, choices); })))
    return failure();
  std::string planHash = hashPlan(module);
  if (failed(run(module, [&](auto &pm) { buildLowerPipeline(pm, forGpu); })))
    return failure();

  if (artifact == Artifact::Tiles)
    return listTiles(module, *profile);
  FailureOr<KernelCode> kernels = extractKernels(module);
  if (failed(kernels))
    return failure();
  if (artifact == Artifact::Ptx)
    return kernels->ptx;
  if (!kernels->ptx.empty())
    assemble(*kernels, profile->arch, nowhere);

  // Lowering loses the bounds of views, and keeps the launches in their order.
  llvm::json::Object fields = describeHostCode(module);
  if (failed(run(module, buildHostLoopsPipeline)))
    return failure();
  // A GPU program's host code only launches, and should run anywhere.
  StringRef hostCpu = forGpu ? "generic" : detectHostCpu();
  fields["abi_version"] = abi::kVersion;
  fields["device"] = forGpu ? "cuda" : "cpu";
  fields["ranks"] = getNumRanks(module);
  fields["target"] = profile->name;
  fields["plan_hash"] = planHash;
  fields["host_cpu"] = hostCpu;
  if (!kernels->ptx.empty())
    fields["ptx_arch"] = kernels->ptxArch;
  if (!kernels->cubin.empty())
    fields["cubin_arch"] = kernels->cubinArch;
  std::string manifest =
      llvm::formatv("{0:2}\n", llvm::json::Value(std::move(fields)));
  if (artifact == Artifact::Manifest)
    return manifest;

  if (failed(run(module, buildHostLLVMPipeline)))
    return failure();
  return linkProgram(module, hostCpu,
                     {{abi::kManifestSymbol, manifest},
                      {abi::kSourceSymbol, source},
                      {abi::kPtxSymbol, kernels->ptx},
                      {abi::kCubinSymbol, kernels->cubin}});
}
