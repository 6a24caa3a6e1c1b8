//===- CommFuseToNVVM.cpp - Which kernels each launch needs ---------------===//

#include "Kernels.h"

#include "commfuse/Conversion/Passes.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/FormatVariadic.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CONVERTCOMMFUSETONVVM
#include "commfuse/Conversion/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;
using llvm::formatv;

static std::string describeBatch(int64_t maxBatch) {
  return maxBatch == 1 ? "" : formatv("_batch{0}", maxBatch).str();
}

static std::string getKernelName(const kernel::GemmSpec &spec) {
  TileAttr tile = spec.tile;
  std::string name =
      formatv("{0}_w{1}_m{2}{3}_k{4}_{5}", stringifyLaunchKind(spec.kind),
              spec.members, spec.getM(), describeBatch(spec.maxBatch),
              spec.getK(), spec.products.front().getInputType());
  for (ProductAttr product : spec.products) {
    name += formatv("_n{0}{1}{2}_{3}", product.getN(),
                    product.getTransposed() ? "_t" : "",
                    product.getBias() ? "_bias" : "", product.getResultType());
    if (StringAttr epilogue = product.getEpilogue())
      name += "_" + epilogue.str();
  }
  name += formatv("{0}_{1}{2}x{3}x{4}_s{5}_{6}x{7}_c{8}",
                  spec.returnsGathered ? "_kept" : "",
                  tile.getWgmma() ? "wgmma" : "mma", tile.getM(), tile.getN(),
                  tile.getK(), tile.getStages(), tile.getWarpsM(),
                  tile.getWarpsN(), tile.getCluster());
  return name;
}

static std::string getKernelName(const kernel::CollectSpec &spec) {
  return formatv("collect_w{0}_{1}_{2}x{3}{4}", spec.members,
                 spec.reduction ? stringifyReduction(*spec.reduction) : "join",
                 spec.chunk.getNumElements(), spec.chunk.getElementType(),
                 describeBatch(spec.maxBatch));
}

static std::string getKernelName(int64_t members) {
  return formatv("acquire_w{0}", members);
}

namespace {
struct ConvertCommFuseToNVVMPass
    : mlir::commfuse::impl::ConvertCommFuseToNVVMBase<
          ConvertCommFuseToNVVMPass> {
  void runOnOperation() override {
    generated.clear();
    SmallVector<LaunchOp> launches;
    getOperation().walk([&](LaunchOp launch) { launches.push_back(launch); });
    for (LaunchOp launch : launches)
      if (failed(addKernels(launch)))
        return signalPassFailure();
  }

  LogicalResult addKernels(LaunchOp launch) {
    GroupsAttr groups = launch.getGroupsAttr();
    int64_t members = groups ? groups.getSize() : 1;
    bool fitsChannel = groups && members <= abi::kMaxChannelMembers;
    bool isFused = groups && launch.getProducts();
    if (isFused && !(launch.getTile() && fitsChannel))
      return launch.emitOpError()
             << "needs a tile, and groups of at most "
             << abi::kMaxChannelMembers << ", to run on a GPU";

    int64_t maxBatch = launch.getVaries() ? getMaxBatch(launch) : 1;
    if (TileAttr tile = launch.getTileAttr()) {
      kernel::GemmSpec spec{
          launch.getKind(), launch.getProductList(), tile, members,
          maxBatch,         launch.returnsGathered()};
      if (tile.getWgmma() &&
          !llvm::all_of(spec.products, std::mem_fn(&ProductAttr::suitsTma)))
        return launch.emitOpError()
               << "has a wgmma tile, but rows that TMA cannot address";
      launch.setKernelAttr(generateOnce(launch,
                                        tile.getWgmma()
                                            ? kernel::generateWgmmaGemm
                                            : kernel::generateMmaSyncGemm,
                                        spec));
    }
    if (!fitsChannel)
      return success();
    if (launch.getKind() != LaunchKind::GemmReduceScatter)
      launch.setAcquireAttr(
          generateOnce(launch, kernel::generateAcquire, members));
    if (launch.getKind() != LaunchKind::AllGatherGemm ||
        launch.returnsGathered())
      launch.setCollectAttr(generateOnce(
          launch, kernel::generateCollect,
          kernel::CollectSpec{launch.getChunkType(), launch.getReduction(),
                              members, maxBatch}));
    return success();
  }

  template <typename Generator, typename Spec>
  KernelAttr generateOnce(LaunchOp launch, Generator generate,
                          const Spec &spec) {
    auto name = StringAttr::get(&getContext(), getKernelName(spec));
    KernelAttr &kernel = generated[name];
    if (!kernel)
      kernel = generate(
          {getOrCreateKernelModule(getOperation()), launch.getLoc(), name},
          spec);
    return kernel;
  }

  DenseMap<StringAttr, KernelAttr> generated;
};
} // namespace
