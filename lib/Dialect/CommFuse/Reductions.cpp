//===- Reductions.cpp - How a GPU's threads share a reduction -------------===//

#include "commfuse/Dialect/CommFuse/Reductions.h"
#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace mlir::commfuse;

Operation *mlir::commfuse::findCombiner(linalg::LinalgOp op) {
  SmallVector<Operation *> combiners;
  if (op.getNumDpsInits() != 1 ||
      !matchReduction(op.getRegionOutputArgs(), 0, combiners) ||
      combiners.size() != 1 || !arith::getNeutralElement(combiners.front()))
    return nullptr;
  Type type = combiners.front()->getResult(0).getType();
  return type.isIntOrFloat() && type.getIntOrFloatBitWidth() <= 64
             ? combiners.front()
             : nullptr;
}

ReductionLayout ReductionLayout::of(linalg::LinalgOp op) {
  ReductionLayout layout;
  SmallVector<unsigned> reductions;
  op.getReductionDims(reductions);
  if (reductions.empty() || !op.getShapesToLoopsMap())
    return layout;
  SmallVector<int64_t> sizes;
  for (Value operand : op->getOperands())
    if (isa<ShapedType>(operand.getType()))
      llvm::append_range(sizes, getLargestType(operand).getShape());
  double points = 1;
  for (auto [loop, trips] :
       llvm::enumerate(op.getShapesToLoopsMap().compose(sizes)))
    (llvm::is_contained(reductions, loop) ? layout.terms : points) *= trips;
  if (!op.hasOnlyProjectedPermutations() || !findCombiner(op) || points == 0)
    return layout;

  // These fill the largest GPU, and make a second launch worth its time.
  constexpr double kThreads = 256 << 10, kFewestTrips = 16,
                   kMostTripsAlone = 64;
  constexpr int64_t kWarp = 32;
  auto runsAlongRows = [&](OpOperand *input) {
    AffineMap map = op.getMatchingIndexingMap(input);
    return map.getNumResults() > 0 &&
           map.getDimPosition(map.getNumResults() - 1) == reductions.back();
  };
  // In a product, neighbouring threads rather read neighbours of the other
  // factor.
  bool isProduct =
      llvm::any_of(op.getDpsInputOperands(), [&](OpOperand *input) {
        AffineMap map = op.getMatchingIndexingMap(input);
        return map.isFunctionOfDim(reductions.back()) && !runsAlongRows(input);
      });
  if (layout.terms >= kWarp &&
      llvm::any_of(op.getDpsInputOperands(), runsAlongRows) &&
      !(isProduct && points >= kThreads / kWarp))
    layout.lanes = kWarp;
  if (layout.countTrips() > kMostTripsAlone)
    layout.parts = std::max(1.0, std::min(kThreads / (points * layout.lanes),
                                          layout.countTrips() / kFewestTrips));
  return layout;
}
