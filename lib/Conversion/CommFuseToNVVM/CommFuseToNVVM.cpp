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

static std::string getKernelName(const kernel::GemmSpec &spec) {
  ProductAttr product = spec.product;
  TileAttr tile = spec.tile;
  return formatv(
      "{0}_w{1}_{2}x{3}x{4}_{5}_{6}{7}{8}_tile{9}x{10}x{11}_s{12}_{13}x{14}",
      stringifyLaunchKind(spec.kind), spec.members, product.getM(),
      product.getN(), product.getK(), product.getInputType(),
      product.getResultType(), product.getTransposed() ? "_t" : "",
      product.getBias() ? "_bias" : "", tile.getM(), tile.getN(), tile.getK(),
      tile.getStages(), tile.getWarpsM(), tile.getWarpsN());
}

static std::string getKernelName(const kernel::CollectSpec &spec) {
  return formatv("collect_w{0}_{1}_{2}x{3}", spec.members,
                 spec.reduction ? stringifyReduction(*spec.reduction) : "join",
                 spec.chunk.getNumElements(), spec.chunk.getElementType());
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

    if (TileAttr tile = launch.getTileAttr()) {
      SmallVector<Attribute> kernels;
      for (ProductAttr product : launch.getProductList())
        kernels.push_back(generateOnce(
            launch, kernel::generateGemm,
            kernel::GemmSpec{launch.getKind(), product, tile, members}));
      launch.setKernelsAttr(ArrayAttr::get(&getContext(), kernels));
    }
    if (!fitsChannel)
      return success();
    if (launch.getKind() != LaunchKind::GemmReduceScatter)
      launch.setAcquireAttr(
          generateOnce(launch, kernel::generateAcquire, members));
    if (launch.getKind() != LaunchKind::AllGatherGemm ||
        launch.returnsGathered())
      launch.setCollectAttr(
          generateOnce(launch, kernel::generateCollect,
                       kernel::CollectSpec{launch.getChunkType(),
                                           launch.getReduction(), members}));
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
