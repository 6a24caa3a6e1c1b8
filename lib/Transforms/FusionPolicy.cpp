//===- FusionPolicy.cpp - Whether to fuse, and with which tile ------------===//

#include "FusionPolicy.h"

#include "commfuse/CostModel/Tiles.h"
#include "commfuse/Transforms/Decision.h"

#include "mlir/AsmParser/AsmParser.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::formatv;

/// Null if the entry's text is not a tile.
static TileAttr parseTile(MLIRContext *context, const TunedGemm &tuned) {
  context->loadDialect<CommFuseDialect>();
  return dyn_cast_if_present<TileAttr>(
      parseAttribute("#commfuse.tile" + tuned.tile, context));
}

FailureOr<CostModel> mlir::commfuse::loadCostModel(Operation *op,
                                                   StringRef target) {
  llvm::Expected<TargetProfile> profile = TargetProfile::load(target);
  if (!profile)
    return emitError(op->getLoc()) << toString(profile.takeError());
  for (auto [index, tuned] : llvm::enumerate(profile->tunedGemms)) {
    TileAttr tile = parseTile(op->getContext(), tuned);
    std::string why = tile ? explainUnusableTile(*profile, {}, tile)
                           : "'" + tuned.tile + "' is not a tile";
    if (!why.empty())
      return emitError(UnknownLoc::get(op->getContext()))
             << "'" << target << "': tuned_gemms[" << index
             << "]: field 'tile': " << why;
  }
  if (failed(verifyBounds(op)))
    return failure();
  return CostModel(std::move(*profile));
}

std::string mlir::commfuse::explainMissingKernel(const CostModel &model,
                                                 ProductAttr product,
                                                 TileAttr written) {
  const TargetProfile &profile = model.getProfile();
  if (!profile.isGpu())
    return "CPUs have no generated kernels";
  if (product.getInputType().isF32())
    return "an f32 GEMM stays with the library: the generated kernels take "
           "bf16 and f16";
  // Kernels count rows, columns and tiles in 32 bits.
  constexpr int64_t kMaxSide = int64_t{1} << 30;
  constexpr int64_t kMaxResults = int64_t{1} << 36;
  if (std::max({product.getM(), product.getN(), product.getK()}) > kMaxSide ||
      product.getM() * product.getN() > kMaxResults)
    return "the generated kernels take sides of up to 2^30 and 2^36 results";
  if (written)
    return explainUnusableTile(profile, product, written);
  if (getTiles(product.getContext(), profile, product).empty())
    return formatv("no tile fits the shared memory of {0}", profile.name);
  return "";
}

/// Several products are one launch, which the widest of them dominates.
static TileAttr findTunedTile(const TargetProfile &profile, LaunchKind kind,
                              ArrayRef<ProductAttr> products) {
  ProductAttr widest =
      *llvm::max_element(products, [](ProductAttr a, ProductAttr b) {
        return a.getN() < b.getN();
      });
  TileAttr best;
  double bestUs = std::numeric_limits<double>::infinity();
  for (const TunedGemm &tuned : profile.tunedGemms) {
    if (tuned.kind != stringifyLaunchKind(kind) || tuned.m != widest.getM() ||
        tuned.n != widest.getN() || tuned.k != widest.getK() ||
        tuned.transposed != widest.getTransposed() || tuned.timeUs >= bestUs)
      continue;
    TileAttr tile = parseTile(widest.getContext(), tuned);
    if (explainUnusableTile(profile, products, tile).empty()) {
      best = tile;
      bestUs = tuned.timeUs;
    }
  }
  return best;
}

TileAttr mlir::commfuse::chooseTile(const CostModel &model, LaunchKind kind,
                                    ArrayRef<ProductAttr> products,
                                    TileAttr written,
                                    function_ref<double(TileAttr)> timeOf) {
  if (written)
    return written;
  if (TileAttr tuned = findTunedTile(model.getProfile(), kind, products))
    return tuned;
  SmallVector<TileAttr> tiles =
      getTiles(products.front().getContext(), model.getProfile(), products);
  return *llvm::min_element(
      tiles, [&](TileAttr a, TileAttr b) { return timeOf(a) < timeOf(b); });
}

std::string mlir::commfuse::describeOp(Operation *op) {
  return formatv("{0} at {1}", op->getName().getStringRef(),
                 describeLocation(op->getLoc()));
}

std::string FusionPolicy::explainObstacle(const Fusion &fusion,
                                          TileAttr written) const {
  const TargetProfile &profile = model.getProfile();
  if (llvm::any_of(fusion.products, std::mem_fn(&ProductAttr::isEmpty)))
    return "the product is empty";
  if (fusion.groups.getSize() == 1)
    return "each group has one rank";
  if (model.spansNodes(fusion.groups))
    return formatv("a group spans nodes, as {0} has {1} ranks on each",
                   profile.name, profile.ranksPerNode);
  if (!profile.peerAccess)
    return formatv("the ranks of {0} cannot reach each other's memory",
                   profile.name);
  if (!profile.isGpu())
    return "";
  if (fusion.groups.getSize() > abi::kMaxChannelMembers)
    return formatv("fused kernels take groups of up to {0} ranks",
                   abi::kMaxChannelMembers);
  for (ProductAttr product : fusion.products)
    if (std::string why = explainMissingKernel(model, product, written);
        !why.empty())
      return why;
  return "";
}

static std::string compareTimes(double fused, double unfused) {
  if (fused == unfused)
    return "fusing is predicted to save nothing";
  return formatv("fusing is predicted to {0} {1:F1} us ({2:P1})",
                 fused < unfused ? "save" : "cost", std::abs(fused - unfused),
                 std::abs(fused / unfused - 1));
}

std::optional<TileAttr> FusionPolicy::decide(Operation *op,
                                             const Fusion &fusion,
                                             bool isWritten,
                                             TileAttr written) const {
  double unfused = model.unfusedUs(fusion);
  Decision decision{stringifyLaunchKind(fusion.kind).str(),
                    "unfused",
                    explainObstacle(fusion, written),
                    {{"unfused", unfused}}};
  if (!decision.reason.empty()) {
    decision.report(op);
    return std::nullopt;
  }

  auto timeOf = [&](TileAttr tile) { return model.fusedUs(fusion, tile); };
  TileAttr tile;
  if (model.getProfile().isGpu())
    tile = chooseTile(model, fusion.kind, fusion.products, written, timeOf);
  double fused = timeOf(tile);
  decision.alternatives.push_back({"fused", fused});

  bool fuses = fused < unfused;
  if (mode != FuseMode::Auto) {
    fuses = mode == FuseMode::Always;
    decision.reason =
        fuses ? "fuse=always was given; " : "fuse=never was given; ";
  } else if (isWritten) {
    fuses = true;
    decision.reason = "the program is written so; ";
  }
  decision.reason += compareTimes(fused, unfused);
  if (fuses)
    decision.choice = "fused";
  decision.report(op);
  return fuses ? std::optional(tile) : std::nullopt;
}

void FusionPolicy::decline(Operation *op, LaunchKind kind,
                           std::string reason) const {
  Decision{stringifyLaunchKind(kind).str(),
           "unfused",
           std::move(reason),
           {{"unfused", predictUs(op, model)}}}
      .report(op);
}
