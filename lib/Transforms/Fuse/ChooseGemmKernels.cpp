//===- ChooseGemmKernels.cpp ----------------------------------------------===//

#include "FusionPolicy.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_CHOOSEGEMMKERNELS
#include "commfuse/Transforms/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

/// Null for the library.
static TileAttr chooseKernel(GemmOp op, const CostModel &model, GemmMode mode) {
  ProductAttr product = op.getProduct();
  TileAttr written = op.getTileAttr();
  if (mode == GemmMode::Library || (mode == GemmMode::Auto && !written) ||
      !explainMissingKernel(model, product, written).empty())
    return nullptr;
  return chooseTile(
      model, GemmKind::Gemm, product, written,
      [&](TileAttr tile) { return model.generatedGemmUs(product, tile); });
}

namespace {
struct ChooseGemmKernelsPass
    : mlir::commfuse::impl::ChooseGemmKernelsBase<ChooseGemmKernelsPass> {
  using Base::Base;

  void runOnOperation() override {
    FailureOr<CostModel> model = loadCostModel(getOperation(), target);
    if (failed(model))
      return signalPassFailure();
    getOperation().walk(
        [&](GemmOp op) { op.setTileAttr(chooseKernel(op, *model, gemm)); });
  }
};
} // namespace
