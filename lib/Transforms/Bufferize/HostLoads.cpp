//===- HostLoads.cpp - Elements that a GPU's host cannot read -------------===//

#include "HostLoads.h"

#include "commfuse/Dialect/CommFuse.h"

#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

/// In order, but for the bodies of linalg ops.
static SmallVector<Operation *> findHostOps(Operation *function) {
  SmallVector<Operation *> ops;
  function->walk<WalkOrder::PreOrder>([&](Operation *op) {
    ops.push_back(op);
    return isa<linalg::LinalgOp>(op) ? WalkResult::skip()
                                     : WalkResult::advance();
  });
  return ops;
}

DenseSet<Value> mlir::commfuse::findLoadedValues(Operation *function) {
  DenseSet<Value> loaded;
  auto isLoaded = [&](Value value) { return loaded.contains(value); };
  for (Operation *op : findHostOps(function))
    if (isa<memref::LoadOp>(op) ||
        (op->getNumRegions() == 0 && isMemoryEffectFree(op) &&
         llvm::any_of(op->getOperands(), isLoaded)))
      loaded.insert_range(op->getResults());
  return loaded;
}

/// The kernels read later than the load did, when its buffer may have changed.
static void loadFromCopy(memref::LoadOp load) {
  ImplicitLocOpBuilder builder(load.getLoc(), load);
  Value copy =
      memref::AllocOp::create(builder, MemRefType::get({}, load.getType()));
  Value element = builder.clone(*load)->getResult(0);
  memref::StoreOp::create(builder, element, copy, ValueRange());
  load->setOperands(copy);
}

/// The ops that compute the loaded values that `op` needs, in order.
static SetVector<Operation *> findSteps(Operation *op,
                                        const DenseSet<Value> &loaded) {
  SetVector<Value> needed;
  needed.insert_range(op->getOperands());
  if (isa<linalg::LinalgOp>(op))
    getUsedValuesDefinedAbove(op->getRegions(), needed);
  SetVector<Operation *> steps;
  for (size_t next = 0; next < needed.size(); ++next)
    if (loaded.contains(needed[next]) &&
        steps.insert(needed[next].getDefiningOp()))
      needed.insert_range(steps.back()->getOperands());
  return topologicalSort(steps);
}

LogicalResult mlir::commfuse::sinkLoadedValues(Operation *function) {
  for (Operation *op : findHostOps(function))
    if (auto load = dyn_cast<memref::LoadOp>(op))
      loadFromCopy(load);

  DenseSet<Value> loaded = findLoadedValues(function);
  SmallVector<Operation *> sunk;
  for (Operation *op : findHostOps(function)) {
    if (op->getNumResults() > 0 && loaded.contains(op->getResult(0))) {
      sunk.push_back(op);
      continue;
    }
    SetVector<Operation *> steps = findSteps(op, loaded);
    if (steps.empty())
      continue;
    if (!isa<linalg::LinalgOp, memref::StoreOp, IndexUpdateOp>(op)) {
      InFlightDiagnostic error = emitError(op->getLoc());
      error << "on GPUs, loops and branches cannot depend on a tensor's "
               "elements, or carry them as scalars";
      error.attachNote(steps.front()->getLoc()) << "the element is read here";
      return error;
    }
    ImplicitLocOpBuilder builder(op->getLoc(), op);
    auto kernel = scf::ExecuteRegionOp::create(builder, TypeRange());
    builder.createBlock(&kernel.getRegion());
    IRMapping mapping;
    for (Operation *step : steps)
      builder.clone(*step, mapping);
    builder.clone(*op, mapping);
    scf::YieldOp::create(builder);
    op->erase();
  }
  for (Operation *op : llvm::reverse(sunk))
    op->erase();
  return success();
}
