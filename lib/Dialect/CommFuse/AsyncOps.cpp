//===- AsyncOps.cpp - Collectives that overlap other work -----------------===//

#include "commfuse/Dialect/CommFuse/Tables.h"

using namespace mlir;
using namespace mlir::commfuse;

bool mlir::commfuse::communicates(Operation *op) {
  auto found = [](CollectiveOpInterface) { return WalkResult::interrupt(); };
  return op->walk(found).wasInterrupted();
}

bool StartOp::takes(Operation *op) {
  if (auto reduce = dyn_cast<AllReduceOpInterface>(op))
    return !reduce.getAlgorithmsAttr() ||
           reduce.getAlgorithmsAttr().getLimits().empty();
  return isa<AllGatherOp, ReduceScatterOp, AllToAllOp, AllToAllVOp>(op);
}

StartOp StartOp::wrap(RewriterBase &rewriter, Operation *collective) {
  Location loc = collective->getLoc();
  rewriter.setInsertionPoint(collective);
  auto start = StartOp::create(rewriter, loc, rewriter.getType<TokenType>());
  auto wait =
      WaitOp::create(rewriter, loc, collective->getResultTypes(), start);
  rewriter.replaceAllOpUsesWith(collective, wait);
  rewriter.createBlock(&start.getRegion());
  rewriter.moveOpBefore(
      collective, YieldOp::create(rewriter, loc, collective->getResults()));
  return start;
}

void StartOp::unwrap(RewriterBase &rewriter) {
  rewriter.replaceOp(getWait(), getYielded());
  rewriter.eraseOp(getBody()->getTerminator());
  rewriter.inlineBlockBefore(getBody(), *this);
  rewriter.eraseOp(*this);
}

WaitOp StartOp::getWait() {
  return (*this)->hasOneUse() ? dyn_cast<WaitOp>(*(*this)->user_begin())
                              : nullptr;
}

LogicalResult StartOp::verifyRegions() {
  // start_c1
  auto collectives = llvm::filter_to_vector(
      llvm::make_pointer_range(*getBody()), communicates);
  bool onlyTables = holdsOnlyTables(*this);
  if (!isa<YieldOp>(getBody()->getTerminator()) ||
      (collectives.size() > 1 && !onlyTables) ||
      !llvm::all_of(collectives, takes))
    return emitOpError("must yield, and hold at most one collective, which is "
                       "not fused with a GEMM and does not switch algorithms");
  // start_c2
  WaitOp wait = getWait();
  if (!wait || wait->getBlock() != (*this)->getBlock())
    return emitOpError("needs one wait, in the same block");
  // start_c3
  for (Operation *op = (*this)->getNextNode(); op && op != wait;
       op = op->getNextNode()) {
    auto other = dyn_cast<WaitOp>(op);
    StartOp its = other ? other.getStart() : nullptr;
    bool overtakes = !onlyTables && its && its->getBlock() == op->getBlock() &&
                     (*this)->isBeforeInBlock(its);
    if (!overtakes && (isa<StartOp>(op) || !communicates(op)))
      continue;
    InFlightDiagnostic error = emitOpError("must be awaited before ");
    error << (overtakes ? "any later start" : "the next collective");
    error.attachNote(op->getLoc()) << "this comes first";
    return error;
  }
  return success();
}

StartOp WaitOp::getStart() { return getToken().getDefiningOp<StartOp>(); }

LogicalResult WaitOp::verify() {
  // wait_c1
  if (!getStart() ||
      !llvm::equal(getStart().getYielded().getTypes(), getResultTypes()))
    return emitOpError(
        "needs the token of a start that yields its result types");
  return success();
}
