//===- IndependentWork.cpp - What could hide a collective -----------------===//

#include "commfuse/CostModel/IndependentWork.h"
#include "commfuse/CostModel/Timeline.h"

using namespace mlir;
using namespace mlir::commfuse;

static constexpr int kFurthestLook = 64;

/// Such a GEMM may yet be fused, and nothing overlaps a fused op.
static bool feedsScatter(Operation *op) {
  return isa<GemmOp>(op) && op->hasOneUse() &&
         isa<ReduceScatterOp>(*op->user_begin());
}

/// The ops of its block that `collective` could be started ahead of, and then
/// those that its wait could follow. Collectives keep their order.
static SmallVector<Operation *> findIndependentOps(Operation *collective) {
  Block *block = collective->getBlock();
  SmallVector<Operation *> found;
  DenseSet<Operation *> tied = {collective};
  auto isUsedByTied = [&](Operation *op) {
    return llvm::any_of(op->getUsers(), [&](Operation *user) {
      return tied.contains(block->findAncestorOpInBlock(*user));
    });
  };
  Operation *op = collective->getPrevNode();
  for (int seen = 0;
       op && seen < kFurthestLook && !communicates(op) && !isa<WaitOp>(op);
       ++seen, op = op->getPrevNode()) {
    // Constants have users everywhere, and no time.
    if (op->getNumOperands() + op->getNumRegions() == 0)
      continue;
    if (isUsedByTied(op))
      tied.insert(op);
    else
      found.push_back(op);
  }

  tied = {collective};
  auto needsTied = [&](Operation *user) {
    return llvm::any_of(user->getOperands(),
                        [&](Value operand) {
                          return tied.contains(operand.getDefiningOp());
                        })
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  op = collective->getNextNode();
  for (int seen = 0; op && seen < kFurthestLook;
       ++seen, op = op->getNextNode()) {
    if (communicates(op) || op->walk(needsTied).wasInterrupted())
      tied.insert(op);
    else if (!feedsScatter(op))
      found.push_back(op);
  }
  return found;
}

double IndependentWork::visit(Operation *collective,
                              function_ref<void(Operation *)> use) const {
  double enoughUs =
      libraryUs(model.getProfile(), *model.getCollective(collective));
  double us = 0;
  for (Operation *op : findIndependentOps(collective)) {
    if (us >= enoughUs)
      break;
    if (claimed.contains(op))
      continue;
    us += predictUs(op, model);
    use(op);
  }
  return us;
}

double IndependentWork::findUs(Operation *collective) const {
  return visit(collective, [](Operation *) {});
}

void IndependentWork::claim(Operation *collective) {
  visit(collective, [&](Operation *op) { claimed.insert(op); });
}
