//===- Distribution.cpp - How threads share a linalg op -------------------===//

#include "Distribution.h"
#include "Target/KernelBuilder.h"
#include "Transforms/Bufferize/Views.h"

#include "mlir/Analysis/SliceAnalysis.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace mlir::commfuse;
using kernel::kWarpSize;

static bool runsAlongLastLoop(linalg::GenericOp op, OpOperand &operand) {
  AffineMap map = op.getMatchingIndexingMap(&operand);
  return map.getNumResults() > 0 &&
         map.getDimPosition(map.getNumResults() - 1) == op.getNumLoops() - 1;
}

static bool takesVectors(linalg::GenericOp op, OpOperand &operand) {
  Value buffer = operand.get();
  return runsAlongLastLoop(op, operand) && isDense(buffer) &&
         isAligned(buffer) && getElementTypeOrSelf(buffer).isIntOrFloat() &&
         !getElementTypeOrSelf(buffer).isInteger(1);
}

/// The op that folds each term into the one result, if lanes can share that.
static Operation *findCombiner(linalg::GenericOp op) {
  SmallVector<Operation *> combiners;
  if (op.getNumDpsInits() != 1 ||
      !matchReduction(op.getRegionOutputArgs(), 0, combiners) ||
      combiners.size() != 1 || !arith::getNeutralElement(combiners.front()))
    return nullptr;
  Type type = combiners.front()->getResult(0).getType();
  return type.isF32() || type.isF64() || type.isInteger(32) ? combiners.front()
                                                            : nullptr;
}

Distribution Distribution::choose(linalg::GenericOp op) {
  // An index inside a nested region would be missed when the body is copied.
  bool isFlat = llvm::all_of(*op.getBlock(), [](Operation &scalar) {
    return scalar.getNumRegions() == 0;
  });
  if (op.getNumLoops() == 0 || !isFlat ||
      !cast<linalg::LinalgOp>(*op).hasOnlyProjectedPermutations())
    return {};
  int64_t last = op.getStaticLoopRanges().back();
  if (ShapedType::isDynamic(last))
    return {};
  auto isRead = [&](OpOperand *input) { return runsAlongLastLoop(op, *input); };
  if (op.getNumReductionLoops() == 1 && last >= kWarpSize && findCombiner(op) &&
      llvm::any_of(op.getDpsInputOperands(), isRead))
    return {.threadsPerPoint = kWarpSize};
  auto isWide = [&](OpOperand &output) { return takesVectors(op, output); };
  constexpr int64_t kMostPoints = 8;
  if (op.getNumReductionLoops() == 0 &&
      llvm::all_of(op.getDpsInitsMutable(), isWide))
    return {.pointsPerThread =
                static_cast<int64_t>(llvm::MinAlign(last, kMostPoints))};
  return {};
}

namespace {
/// Emits the accesses and the body of one op, at any point of its loops.
class PointEmitter {
public:
  PointEmitter(RewriterBase &rewriter, linalg::GenericOp op)
      : b(op.getLoc(), rewriter), op(op) {}

  SmallVector<Value> delinearize(Value index, ArrayRef<OpFoldResult> sizes) {
    if (sizes.empty())
      return {};
    return affine::AffineDelinearizeIndexOp::create(b, index, sizes)
        .getResults();
  }

  /// `count` points along the last loop, of which `point` counts whole runs.
  void emitRun(SmallVector<Value> point, int64_t count) {
    Value first = point.back() =
        arith::MulIOp::create(b, point.back(), index(count));
    auto getAlignment = [&](Value buffer) {
      return llvm::Align(kernel::getWidestAccess(
          count * getElementBytes(getElementTypeOrSelf(buffer))));
    };
    auto vectors = llvm::map_to_vector(
        op->getOpOperands(), [&](OpOperand &operand) -> Value {
          if (!takesVectors(op, operand) ||
              !op.payloadUsesValueFromOperand(&operand))
            return nullptr;
          Value buffer = operand.get();
          return vector::LoadOp::create(
              b, VectorType::get(count, getElementTypeOrSelf(buffer)), buffer,
              getIndices(operand, point), false, getAlignment(buffer));
        });

    SmallVector<SmallVector<Value>> results(op.getNumDpsInits());
    for (int64_t offset : llvm::seq(count)) {
      point.back() = arith::AddIOp::create(b, first, index(offset));
      SmallVector<Value> yielded =
          evaluate(point, [&](OpOperand &operand) -> Value {
            Value vector = vectors[operand.getOperandNumber()];
            return vector ? vector::ExtractOp::create(b, vector, offset)
                          : load(operand, point);
          });
      for (auto [elements, value] : llvm::zip_equal(results, yielded))
        elements.push_back(value);
    }

    point.back() = first;
    for (auto [elements, output] :
         llvm::zip_equal(results, op.getDpsInitsMutable())) {
      Value vector = vector::FromElementsOp::create(
          b, VectorType::get(count, elements.front().getType()), elements);
      vector::StoreOp::create(b, vector, output.get(),
                              getIndices(output, point), false,
                              getAlignment(output.get()));
    }
  }

  /// This lane's terms of the reduction at `point`, and then the warp's sum.
  void emitWarpReduction(SmallVector<Value> point, Value lane) {
    Operation *combiner = findCombiner(op);
    auto combine = [&](Value x, Value y) {
      Operation *copy = b.clone(*combiner);
      copy->setOperands({x, y});
      return copy->getResult(0);
    };
    OpOperand &output = op.getDpsInitsMutable()[0];
    Value neutral =
        arith::ConstantOp::create(b, *arith::getNeutralElement(combiner));
    Value end = index(op.getStaticLoopRanges().back());
    auto loop = scf::ForOp::create(b, lane, end, index(kWarpSize), neutral);
    b.setInsertionPointToStart(loop.getBody());
    point.push_back(loop.getInductionVar());
    scf::YieldOp::create(b, evaluate(point, [&](OpOperand &operand) {
                           return &operand == &output ? loop.getRegionIterArg(0)
                                                      : load(operand, point);
                         }));

    b.setInsertionPointAfter(loop);
    Value total = loop.getResult(0);
    for (int32_t distance = kWarpSize / 2; distance > 0; distance /= 2)
      total =
          combine(total, gpu::ShuffleOp::create(b, total, distance, kWarpSize,
                                                gpu::ShuffleMode::XOR)
                             .getShuffleResult());
    Value isFirst =
        arith::CmpIOp::create(b, arith::CmpIPredicate::eq, lane, index(0));
    b.setInsertionPoint(scf::IfOp::create(b, isFirst).thenYield());
    total = combine(load(output, point), total);
    memref::StoreOp::create(b, total, output.get(), getIndices(output, point));
  }

private:
  Value index(int64_t value) {
    return arith::ConstantIndexOp::create(b, value);
  }

  SmallVector<Value> getIndices(OpOperand &operand, ArrayRef<Value> point) {
    return applyPermutationMap(op.getMatchingIndexingMap(&operand), point);
  }

  Value load(OpOperand &operand, ArrayRef<Value> point) {
    if (op.isScalar(&operand))
      return operand.get();
    return memref::LoadOp::create(b, operand.get(), getIndices(operand, point));
  }

  /// What the body yields. `read` gives the elements that it uses.
  SmallVector<Value> evaluate(ArrayRef<Value> point,
                              function_ref<Value(OpOperand &)> read) {
    IRMapping mapping;
    for (OpOperand &operand : op->getOpOperands())
      if (op.payloadUsesValueFromOperand(&operand))
        mapping.map(op.getMatchingBlockArgument(&operand), read(operand));
    for (Operation &scalar : op.getBlock()->without_terminator()) {
      if (auto loop = dyn_cast<linalg::IndexOp>(scalar))
        mapping.map(loop.getResult(), point[loop.getDim()]);
      else
        b.clone(scalar, mapping);
    }
    return llvm::map_to_vector(
        op.getBlock()->getTerminator()->getOperands(),
        [&](Value value) { return mapping.lookupOrDefault(value); });
  }

  ImplicitLocOpBuilder b;
  linalg::GenericOp op;
};
} // namespace

/// Upstream's loops, of which the parallel ones take just one trip.
static void lowerOnePoint(RewriterBase &rewriter, linalg::GenericOp op,
                          ValueRange point) {
  linalg::LinalgLoops loops = *linalg::linalgOpToLoops(rewriter, op);
  for (auto [loop, index] : llvm::zip(loops, point)) {
    Block *body = cast<scf::ForOp>(loop).getBody();
    rewriter.eraseOp(body->getTerminator());
    rewriter.inlineBlockBefore(body, loop, index);
    rewriter.eraseOp(loop);
  }
}

void Distribution::lower(RewriterBase &rewriter, linalg::GenericOp op,
                         ArrayRef<OpFoldResult> sizes, Value thread) const {
  rewriter.setInsertionPoint(op);
  PointEmitter emitter(rewriter, op);
  SmallVector<OpFoldResult> basis(sizes);
  if (threadsPerPoint > 1) {
    basis.push_back(rewriter.getIndexAttr(threadsPerPoint));
    SmallVector<Value> point = emitter.delinearize(thread, basis);
    Value lane = point.pop_back_val();
    emitter.emitWarpReduction(point, lane);
  } else if (pointsPerThread > 1) {
    basis.back() = rewriter.getIndexAttr(*getConstantIntValue(basis.back()) /
                                         pointsPerThread);
    emitter.emitRun(emitter.delinearize(thread, basis), pointsPerThread);
  } else {
    lowerOnePoint(rewriter, op, emitter.delinearize(thread, basis));
  }
  rewriter.eraseOp(op);
}
