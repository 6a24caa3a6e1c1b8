//===- RotateLoops.cpp - Loops that carry tokens --------------------------===//

#include "commfuse/Dialect/CommFuse.h"
#include "commfuse/Transforms/Passes.h"

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/IRMapping.h"

namespace mlir::commfuse {
#define GEN_PASS_DEF_ROTATELOOPS
#include "commfuse/Transforms/Passes.h.inc"
} // namespace mlir::commfuse

using namespace mlir;
using namespace mlir::commfuse;

static bool isToken(Value value) { return isa<TokenType>(value.getType()); }

static WaitOp getWaitFor(Value token) {
  return cast<WaitOp>(*token.user_begin());
}

/// Moves waits up until they meet start_c3. An earlier wait changes no result.
static void hoistWaits(Block &block) {
  auto starts = llvm::to_vector(block.getOps<StartOp>());
  for (StartOp start : llvm::reverse(starts))
    if (Operation *obstacle = start.getWait() ? start.findObstacle() : nullptr)
      start.getWait()->moveBefore(obstacle);
}

/// Has the loop carry what its waits give, in place of the tokens.
static void waitAtEndOfTrip(scf::ForOp loop) {
  IRRewriter rewriter(loop);
  Operation *yield = loop.getBody()->getTerminator();
  // Each list has one entry for each value that the new loop carries.
  SmallVector<Value> inits, yielded, arguments, results;
  SmallVector<WaitOp> replaced;
  for (auto [init, next, argument, result] :
       llvm::zip_equal(loop.getInitArgs(), yield->getOperands(),
                       loop.getRegionIterArgs(), loop.getResults())) {
    auto receive = [&](Value value, Operation *user) -> SmallVector<Value> {
      if (!isToken(value))
        return {value};
      rewriter.setInsertionPoint(user);
      return WaitOp::create(rewriter, value.getLoc(),
                            getWaitFor(result).getResultTypes(), value)
          .getResults();
    };
    auto replace = [&](Value value) -> SmallVector<Value> {
      if (!isToken(value))
        return {value};
      return replaced.emplace_back(getWaitFor(value)).getResults();
    };
    inits.append(receive(init, loop));
    yielded.append(receive(next, yield));
    arguments.append(replace(argument));
    results.append(replace(result));
  }
  yield->setOperands(yielded);
  rewriter.setInsertionPoint(loop);
  auto plain = scf::ForOp::create(
      rewriter, loop.getLoc(), loop.getLowerBound(), loop.getUpperBound(),
      loop.getStep(), inits, [](OpBuilder &, Location, Value, ValueRange) {},
      loop.getUnsignedCmp());
  Block &body = *plain.getBody();
  body.getOperations().splice(body.end(), loop.getBody()->getOperations());
  rewriter.replaceAllUsesWith(loop.getInductionVar(), plain.getInductionVar());
  rewriter.replaceAllUsesWith(arguments, plain.getRegionIterArgs());
  rewriter.replaceAllUsesWith(results, plain.getResults());
  for (WaitOp wait : replaced)
    wait.erase();
  loop.erase();
  hoistWaits(body);
}

namespace {
/// A loop whose trips are a head, with all waits for carried tokens, and a
/// tail, with all starts of them.
class Rotation {
public:
  explicit Rotation(scf::ForOp loop)
      : loop(loop), body(*loop.getBody()), builder(loop) {
    auto isYielded = [&](Operation &op) {
      return isa<StartOp>(op) && !cast<StartOp>(op).getWait();
    };
    tail = &*llvm::find_if(body, isYielded);
    for (WaitOp wait : llvm::to_vector(body.getOps<WaitOp>())) {
      Operation *start = wait.getToken().getDefiningOp();
      if (isInTail(wait) && !(start && isInTail(start)))
        wait->moveBefore(tail);
    }
    copyCheapOpsToTail();
    for (BlockArgument argument : loop.getRegionIterArgs())
      if (isUsedInTail(argument))
        live.push_back(argument);
    for (Operation &op : getHead())
      llvm::copy_if(op.getResults(), std::back_inserter(live),
                    [&](Value value) { return isUsedInTail(value); });
  }

  void apply(int64_t trips) {
    Location loc = loop.getLoc();
    Value first = loop.getLowerBound(), step = loop.getStep();
    Value further = arith::ConstantOp::create(
        builder, loc, builder.getIntegerAttr(step.getType(), trips - 1));
    Value distance = builder.createOrFold<arith::MulIOp>(loc, step, further);
    Value last = builder.createOrFold<arith::AddIOp>(loc, first, distance);
    auto rotated = scf::ForOp::create(
        builder, loc, first, last, step,
        cloneHead(builder, first, loop.getInitArgs()),
        [&](OpBuilder &inner, Location, Value counter, ValueRange values) {
          SmallVector<Value> carried = cloneTail(inner, counter, values);
          Value next = arith::AddIOp::create(inner, loc, counter, step);
          scf::YieldOp::create(inner, loc, cloneHead(inner, next, carried));
        },
        loop.getUnsignedCmp());
    loop.replaceAllUsesWith(cloneTail(builder, last, rotated.getResults()));
    loop.erase();
    hoistWaits(*rotated.getBody());
  }

private:
  bool isInTail(Operation *op) {
    return !body.findAncestorOpInBlock(*op)->isBeforeInBlock(tail);
  }
  bool isUsedInTail(Value value) {
    return llvm::any_of(value.getUsers(),
                        [&](Operation *user) { return isInTail(user); });
  }
  llvm::iterator_range<Block::iterator> getHead() {
    return {body.begin(), tail->getIterator()};
  }

  /// A size or a condition that a loop carries could no longer be traced.
  void copyCheapOpsToTail() {
    SmallVector<Operation *> head;
    for (Operation &op : getHead())
      head.push_back(&op);
    for (Operation *op : llvm::reverse(head)) {
      bool isCheap =
          isa<tensor::EmptyOp>(op) ||
          (isPure(op) && op->getNumRegions() == 0 &&
           llvm::none_of(op->getResultTypes(), llvm::IsaPred<ShapedType>));
      if (!isCheap || llvm::none_of(op->getResults(), [&](Value value) {
            return isUsedInTail(value);
          }))
        continue;
      Operation *copy = OpBuilder(tail).clone(*op);
      op->replaceUsesWithIf(copy->getResults(), [&](OpOperand &use) {
        return isInTail(use.getOwner());
      });
      tail = copy;
    }
  }

  /// From the values that the loop carries to those in `live`.
  SmallVector<Value> cloneHead(OpBuilder &at, Value counter,
                               ValueRange carried) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), counter);
    mapping.map(loop.getRegionIterArgs(), carried);
    for (Operation &op : getHead())
      at.clone(op, mapping);
    return llvm::map_to_vector(
        live, [&](Value value) { return mapping.lookup(value); });
  }

  /// And back.
  SmallVector<Value> cloneTail(OpBuilder &at, Value counter,
                               ValueRange values) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), counter);
    mapping.map(live, values);
    for (Operation &op : llvm::make_range(tail->getIterator(),
                                          body.getTerminator()->getIterator()))
      at.clone(op, mapping);
    return llvm::map_to_vector(loop.getYieldedValues(), [&](Value value) {
      return mapping.lookupOrDefault(value);
    });
  }

  scf::ForOp loop;
  Block &body;
  OpBuilder builder;
  /// Its first op.
  Operation *tail;
  /// What the tail takes from the head and from the trip before.
  SmallVector<Value> live;
};

struct RotateLoopsPass
    : mlir::commfuse::impl::RotateLoopsBase<RotateLoopsPass> {
  void runOnOperation() override { rotateLoops(getOperation()); }
};
} // namespace

void mlir::commfuse::rotateLoops(Operation *root) {
  SmallVector<scf::ForOp> loops;
  root->walk([&](scf::ForOp loop) {
    if (llvm::any_of(loop.getInitArgs(),
                     [](Value init) { return init.getDefiningOp<StartOp>(); }))
      loops.push_back(loop);
  });
  // Inner loops come first.
  for (scf::ForOp loop : loops) {
    Block &outer = *loop->getBlock();
    std::optional<APInt> trips = loop.getStaticTripCount();
    if (trips && trips->isStrictlyPositive())
      Rotation(loop).apply(trips->getSExtValue());
    else
      waitAtEndOfTrip(loop);
    hoistWaits(outer);
  }
}
