//===- ProgramTime.cpp - The time of a whole function ---------------------===//

#include "commfuse/CostModel/CostModel.h"

#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace mlir::commfuse;

static double bytesOf(Value value) {
  return isa<ShapedType>(value.getType()) ? getSizeInBytes(value) : 0;
}

/// The copy that brings the parts along `dim` together, if they are apart.
static double layoutUs(Value tensor, int64_t dim, const CostModel &model) {
  if (hasContiguousParts(cast<ShapedType>(tensor.getType()), dim))
    return 0;
  return model.streamingUs(2 * bytesOf(tensor));
}

static double linalgUs(linalg::LinalgOp op, const CostModel &model) {
  double bytes = 0;
  for (Value tensor : op->getOperands())
    bytes += bytesOf(tensor);
  return model.streamingUs(bytes);
}

/// Counts the slowest branch, and one trip of a loop whose count is unknown.
static double regionsUs(Operation *op, const CostModel &model,
                        Execution execution) {
  double slowest = 0;
  for (Region &region : op->getRegions()) {
    double us = 0;
    for (Operation &nested : region.getOps())
      us += predictUs(&nested, model, execution);
    slowest = std::max(slowest, us);
  }
  if (auto loop = dyn_cast<scf::ForOp>(op))
    if (std::optional<APInt> trips = loop.getStaticTripCount())
      return slowest * trips->roundToDouble();
  return slowest;
}

double mlir::commfuse::predictUs(Operation *op, const CostModel &model,
                                 Execution execution) {
  bool asDecided = execution == Execution::AsDecided;
  return TypeSwitch<Operation *, double>(op)
      .Case([&](GemmOp gemm) {
        return asDecided && gemm.getTile()
                   ? model.generatedGemmUs(gemm.getProduct(), *gemm.getTile())
                   : model.libraryGemmUs(gemm.getProduct());
      })
      .Case<AllGatherGemmOp, GemmReduceScatterOp>([&](auto fused) {
        return asDecided ? model.fusedUs(Fusion::of(fused), fused.getTileAttr())
                         : model.unfusedUs(Fusion::of(fused));
      })
      .Case([&](AllGatherOp gather) {
        return model.libraryCollectiveUs(LaunchKind::AllGather,
                                         gather.getGroups(),
                                         bytesOf(gather.getInput())) +
               layoutUs(gather, gather.getDim(), model);
      })
      .Case([&](ReduceScatterOp scatter) {
        return layoutUs(scatter.getInput(), scatter.getDim(), model) +
               model.libraryCollectiveUs(LaunchKind::ReduceScatter,
                                         scatter.getGroups(), bytesOf(scatter));
      })
      .Case([&](AllReduceOp reduce) {
        return model.libraryCollectiveUs(LaunchKind::AllReduce,
                                         reduce.getGroups(), bytesOf(reduce));
      })
      .Case([&](AllToAllOp exchange) {
        GroupsAttr groups = exchange.getGroups();
        return layoutUs(exchange.getInput(), exchange.getSplitDim(), model) +
               model.libraryCollectiveUs(LaunchKind::AllToAll, groups,
                                         bytesOf(exchange) / groups.getSize()) +
               layoutUs(exchange, exchange.getConcatDim(), model);
      })
      .Case([&](linalg::LinalgOp other) { return linalgUs(other, model); })
      .Default([&](Operation *) { return regionsUs(op, model, execution); });
}
