//===- Distribution.cpp - How threads share a linalg op -------------------===//

#include "Distribution.h"
#include "Target/KernelBuilder.h"
#include "Transforms/Bufferize/Views.h"

#include "commfuse/Dialect/CommFuse/Reductions.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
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

Distribution Distribution::choose(linalg::GenericOp op) {
  // An index inside a nested region would be missed when the body is copied.
  bool isFlat = llvm::all_of(*op.getBlock(), [](Operation &scalar) {
    return scalar.getNumRegions() == 0;
  });
  if (op.getNumLoops() == 0 || !isFlat ||
      !cast<linalg::LinalgOp>(*op).hasOnlyProjectedPermutations())
    return {};
  if (op.getNumReductionLoops() != 0) {
    auto isOnePerPoint = [&](OpOperand &output) {
      return llvm::all_of(op.getMatchingIndexingMap(&output).getResults(),
                          [&](AffineExpr loop) {
                            return cast<AffineDimExpr>(loop).getPosition() <
                                   op.getNumParallelLoops();
                          });
    };
    if (!llvm::all_of(op.getDpsInitsMutable(), isOnePerPoint))
      return {};
    ReductionLayout layout = ReductionLayout::of(op);
    // What a wrapper loads can move into only one kernel.
    return {.accumulates = true,
            .lanes = layout.lanes,
            .parts = isa<scf::ExecuteRegionOp>(op->getParentOp())
                         ? 1
                         : layout.parts};
  }
  int64_t last = op.getStaticLoopRanges().back();
  if (ShapedType::isDynamic(last))
    return {};
  auto isWide = [&](OpOperand &output) { return takesVectors(op, output); };
  constexpr int64_t kMostPoints = 8;
  if (llvm::all_of(op.getDpsInitsMutable(), isWide))
    return {.pointsPerThread =
                static_cast<int64_t>(llvm::MinAlign(last, kMostPoints))};
  return {};
}

Distribution Distribution::forJoining() const {
  return {.accumulates = true,
          .lanes = parts >= kWarpSize ? kWarpSize : 1,
          .joined = parts,
          .partials = partials};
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

  /// This thread's terms of a reduction, and then those of its warp.
  void emitReduction(const Distribution &how, ArrayRef<OpFoldResult> sizes,
                     Value thread) {
    ArrayRef<OpFoldResult> outer = sizes.take_front(op.getNumParallelLoops()),
                           inner = sizes.drop_front(outer.size());
    // Neighbouring threads have the lanes of one point, or else neighbouring
    // points.
    SmallVector<OpFoldResult> basis = {b.getIndexAttr(how.parts)};
    llvm::append_range(basis, outer);
    basis.push_back(b.getIndexAttr(how.lanes));
    SmallVector<Value> point = delinearize(thread, basis);
    Value lane = point.pop_back_val(), part = point.front();
    point.erase(point.begin());
    auto findPartial = [&](Value which, int64_t count) -> Value {
      return affine::AffineLinearizeIndexOp::create(
          b, llvm::to_vector(llvm::concat<const Value>(point, ArrayRef(which))),
          llvm::to_vector(llvm::concat<const OpFoldResult>(
              outer, ArrayRef<OpFoldResult>(b.getIndexAttr(count)))));
    };
    memref::GlobalOp global = how.partials;
    Value partials = global ? memref::GetGlobalOp::create(b, global.getType(),
                                                          global.getName())
                            : Value();
    // The results do not depend on the other loops.
    SmallVector<Value> corner(point);
    corner.append(inner.size(), index(0));

    bool isShared = how.lanes * how.parts > 1 || how.joined;
    SmallVector<Value> totals;
    for (OpOperand &output : op.getDpsInitsMutable())
      totals.push_back(isShared
                           ? arith::ConstantOp::create(
                                 b, *arith::getNeutralElement(findCombiner(op)))
                           : load(output, corner));
    Value terms = index(how.joined ? how.joined : 1);
    for (OpFoldResult size : inner.take_front(how.joined ? 0 : inner.size()))
      terms = arith::MulIOp::create(
          b, terms, getValueOrCreateConstantIndexOp(b, b.getLoc(), size));
    Value first = arith::AddIOp::create(
        b, arith::MulIOp::create(b, part, index(how.lanes)), lane);
    totals = accumulate(
        first, terms, how.lanes * how.parts, totals,
        [&](Value term, ValueRange sums) -> SmallVector<Value> {
          if (how.joined)
            return {combine(sums.front(),
                            memref::LoadOp::create(
                                b, partials, findPartial(term, how.joined)))};
          SmallVector<Value> whole(point);
          whole.append(delinearize(term, inner));
          return evaluate(whole, [&](OpOperand &operand) {
            return op.isDpsInit(&operand)
                       ? sums[operand.getOperandNumber() - op.getNumDpsInputs()]
                       : load(operand, whole);
          });
        });

    for (int32_t distance = how.lanes / 2; distance > 0; distance /= 2)
      totals.front() =
          combine(totals.front(), shuffle(totals.front(), distance));
    Value isFirst =
        arith::CmpIOp::create(b, arith::CmpIPredicate::eq, lane, index(0));
    b.setInsertionPoint(scf::IfOp::create(b, isFirst).thenYield());
    for (auto [total, output] :
         llvm::zip_equal(totals, op.getDpsInitsMutable())) {
      if (how.parts > 1)
        memref::StoreOp::create(b, total, partials,
                                findPartial(part, how.parts));
      else
        memref::StoreOp::create(
            b, isShared ? combine(load(output, corner), total) : total,
            output.get(), getIndices(output, corner));
    }
  }

private:
  /// Runs `step` on every `stride`th number from `first` to `end`.
  ValueRange
  accumulate(Value first, Value end, int64_t stride, ValueRange initial,
             function_ref<SmallVector<Value>(Value, ValueRange)> step) {
    auto loop = scf::ForOp::create(b, first, end, index(stride), initial);
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(loop.getBody());
    SmallVector<Value> next =
        step(loop.getInductionVar(), loop.getRegionIterArgs());
    scf::YieldOp::create(b, next);
    return loop.getResults();
  }

  Value combine(Value x, Value y) {
    Operation *copy = b.clone(*findCombiner(op));
    copy->setOperands({x, y});
    return copy->getResult(0);
  }

  /// The lanes exchange 32 bits or more.
  Value shuffle(Value value, int32_t distance) {
    Type type = value.getType(),
         bits = b.getIntegerType(type.getIntOrFloatBitWidth());
    bool isNarrow = type.getIntOrFloatBitWidth() < 32;
    if (isNarrow)
      value = arith::ExtUIOp::create(
          b, b.getI32Type(), b.createOrFold<arith::BitcastOp>(bits, value));
    value = gpu::ShuffleOp::create(b, value, distance, kWarpSize,
                                   gpu::ShuffleMode::XOR)
                .getShuffleResult();
    return isNarrow ? b.createOrFold<arith::BitcastOp>(
                          type, arith::TruncIOp::create(b, bits, value))
                    : value;
  }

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
  SmallVector<OpFoldResult> basis(sizes.take_front(op.getNumParallelLoops()));
  if (accumulates) {
    emitter.emitReduction(*this, sizes, thread);
  } else if (pointsPerThread > 1) {
    basis.back() = rewriter.getIndexAttr(*getConstantIntValue(basis.back()) /
                                         pointsPerThread);
    emitter.emitRun(emitter.delinearize(thread, basis), pointsPerThread);
  } else {
    lowerOnePoint(rewriter, op, emitter.delinearize(thread, basis));
  }
  rewriter.eraseOp(op);
}
