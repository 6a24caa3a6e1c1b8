//===- SchedToTile.cpp - Which kernels each launch needs ------------------===//

#include "Transforms/Bufferize/Views.h"
#include "Kernels.h"
#include "TableKernel.h"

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
  for (int64_t k : spec.moreDepths)
    name += formatv("_plus{0}", k);
  name += formatv("{0}_{1}{2}x{3}x{4}_s{5}_{6}x{7}_c{8}",
                  spec.returnsGathered ? "_kept" : "",
                  tile.getWgmma() ? "wgmma" : "mma", tile.getM(), tile.getN(),
                  tile.getK(), tile.getStages(), tile.getWarpsM(),
                  tile.getWarpsN(), tile.getCluster());
  return name;
}

static std::string getKernelName(const kernel::ChunkSpec &spec) {
  bool isFused = spec.kind == LaunchKind::AllGatherGemm ||
                 spec.kind == LaunchKind::GemmReduceScatter;
  std::string name = formatv(
      "{0}_w{1}_{2}_{3}x{4}{5}",
      isFused ? "collect" : stringifyLaunchKind(spec.kind), spec.members,
      spec.reduction ? stringifyReduction(*spec.reduction) : "join",
      spec.chunk.getNumElements(), spec.chunk.getElementType(),
      describeBatch(spec.maxBatch));
  for (auto [side, run] :
       {std::pair("in", spec.inputRun), {"out", spec.resultRun}})
    if (run)
      name += formatv("_{0}{1}{2}", side, run.getElements(),
                      run.getVaries() ? "v" : "");
  return name;
}

static std::string getKernelName(const kernel::AllReduceSpec &spec) {
  std::string name = formatv(
      "{0}_w{1}_{2}_{3:$[_]}x{4}{5}{6}{7}", stringifyAlgorithm(spec.algorithm),
      spec.members, stringifyReduction(spec.reduction),
      llvm::iterator_range(spec.parts), spec.element,
      describeBatch(spec.maxBatch), spec.readsScratch ? "_in" : "",
      spec.writesScratch ? "_out" : "");
  if (spec.getLargestBatch() < spec.maxBatch)
    name += formatv("_upto{0}", spec.getLargestBatch());
  if (spec.norm)
    name += formatv(
        "_norm{0}_{1:x-}", spec.norm.getColumns(),
        spec.norm.getEpsilon().getValue().bitcastToAPInt().getZExtValue());
  return name;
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
    if (launch.isTableOp()) {
      kernel::addTableKernels(launch, [&](const Twine &name, auto generate) {
        return findOrGenerate(launch, name, generate);
      });
      return success();
    }
    GroupsAttr groups = launch.getGroupsAttr();
    int64_t members = groups ? groups.getSize() : 1;
    bool fitsChannel = groups && members <= abi::kMaxChannelMembers;
    bool isFused = groups && launch.getProducts();
    if (isFused && launch.getTile() && !fitsChannel)
      return launch.emitOpError()
             << "has a tile, so it needs groups of at most "
             << abi::kMaxChannelMembers;

    int64_t maxBatch = launch.getVaries() ? getMaxBatch(launch) : 1;
    if (TileAttr tile = launch.getTileAttr()) {
      kernel::GemmSpec spec{
          launch.getKind(), launch.getProductList(), tile, members,
          maxBatch,         launch.returnsGathered()};
      if (tile.getWgmma() &&
          !llvm::all_of(spec.products, [&](ProductAttr product) {
            return tile.canLoad(product);
          }))
        return launch.emitOpError()
               << "has a wgmma tile, but rows that TMA cannot address";
      if (spec.kind == LaunchKind::GemmReduceScatter) {
        for (ProductAttr term : llvm::drop_begin(spec.products))
          spec.moreDepths.push_back(term.getK());
        spec.products.truncate(1);
      }
      launch.setKernelAttr(generateOnce(launch,
                                        tile.getWgmma()
                                            ? kernel::generateWgmmaGemm
                                            : kernel::generateMmaSyncGemm,
                                        spec));
    }
    if (launch.getKind() == LaunchKind::AllReduce && fitsChannel)
      return addAllReduceKernels(launch, maxBatch);
    if (fitsChannel)
      addChunkKernels(launch, maxBatch);
    return success();
  }

  void addChunkKernels(LaunchOp launch, int64_t maxBatch) {
    int64_t members = launch.getGroupsAttr().getSize();
    kernel::ChunkSpec spec{launch.getKind(),
                           launch.getChunkType(),
                           launch.getReduction(),
                           members,
                           maxBatch,
                           launch.getInputRunAttr(),
                           launch.getResultRunAttr()};
    if (!launch.getProducts()) {
      launch.setKernelAttr(
          generateOnce(launch, kernel::generateExchange, spec));
      return setChannel(launch, "exchange",
                        members * getSizeInBytes(spec.chunk));
    }
    // NCCL carries such an op. This stands in where the ranks share a process.
    if (!launch.getTile()) {
      spec.kind = launch.getKind() == LaunchKind::AllGatherGemm
                      ? LaunchKind::AllGather
                      : LaunchKind::ReduceScatter;
      return launch.setCollectAttr(
          generateOnce(launch, kernel::generateExchange, spec));
    }
    if (launch.getKind() == LaunchKind::AllGatherGemm)
      launch.setAcquireAttr(
          generateOnce(launch, kernel::generateAcquire, members));
    if (launch.getKind() == LaunchKind::GemmReduceScatter ||
        launch.returnsGathered())
      launch.setCollectAttr(
          generateOnce(launch, kernel::generateCollect, spec));
  }

  LogicalResult addAllReduceKernels(LaunchOp launch, int64_t maxBatch) {
    AlgorithmsAttr chosen = launch.getAlgorithmsAttr();
    if (chosen.getChoices().size() != 1)
      return launch.emitOpError() << "needs its switch expanded first";
    Algorithm algorithm = chosen.getChoices().front();
    int64_t bytes = getSizeInBytes(launch.getChunkType());
    kernel::AllReduceSpec spec{
        algorithm,
        *launch.getReduction(),
        launch.getChunkType().getElementType(),
        *launch.getParts(),
        launch.getGroupsAttr().getSize(),
        maxBatch,
        chosen.getLimits().empty() ? bytes : chosen.getLimits().front(),
        launch.getNormAttr()};
    if (algorithm == Algorithm::Push && spec.mostBytes > kMostPushBytes)
      return emitError(launch.getLoc())
             << "the push all-reduce takes up to " << kMostPushBytes
             << " bytes, not " << spec.mostBytes;
    auto generate = [&](Algorithm variant) {
      spec.algorithm = variant;
      return generateOnce(launch, kernel::generateAllReduce, spec);
    };
    if (spec.norm)
      launch.setNormAloneAttr(generate(Algorithm::Library));
    if (algorithm == Algorithm::Multimem) {
      launch.setWithoutMulticastAttr(generate(Algorithm::TwoShot));
      spec.readsScratch =
          spec.parts.size() == 1 && isInScratch(launch.getInputs()[0]);
      spec.writesScratch = launch.getOutputs().size() == 1 &&
                           isInScratch(launch.getOutputs()[0]);
    }
    // Where there is no NCCL, two shots stand in for it.
    launch.setKernelAttr(generate(
        algorithm == Algorithm::Library ? Algorithm::TwoShot : algorithm));
    launch.setPeer(algorithm != Algorithm::Library);
    // Each algorithm has a channel, as a flag must move in every epoch.
    setChannel(launch, stringifyAlgorithm(spec.algorithm), spec.getDataBytes(),
               spec.readsScratch || spec.writesScratch);
    return success();
  }

  void setChannel(LaunchOp launch, StringRef name, int64_t dataBytes,
                  bool symmetricScratch = false) {
    launch.setChannelAttr(ChannelAttr::get(&getContext(),
                                           StringAttr::get(&getContext(), name),
                                           dataBytes, symmetricScratch));
  }

  template <typename Generator, typename Spec>
  KernelAttr generateOnce(LaunchOp launch, Generator generate,
                          const Spec &spec) {
    return findOrGenerate(
        launch, getKernelName(spec),
        [&](const kernel::Destination &to) { return generate(to, spec); });
  }

  KernelAttr findOrGenerate(
      LaunchOp launch, const Twine &text,
      function_ref<KernelAttr(const kernel::Destination &)> generate) {
    auto name = StringAttr::get(&getContext(), text);
    KernelAttr &kernel = generated[name];
    if (!kernel)
      kernel = generate(
          {getOrCreateKernelModule(getOperation()), launch.getLoc(), name});
    return kernel;
  }

  DenseMap<StringAttr, KernelAttr> generated;
};
} // namespace
