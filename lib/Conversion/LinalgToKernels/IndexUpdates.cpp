//===- IndexUpdates.cpp - An index_update as loops ------------------------===//

#include "IndexUpdates.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace mlir::commfuse;

namespace {
/// Each method leaves the insertion point in the region that it opens.
class UpdateEmitter {
public:
  explicit UpdateEmitter(IndexUpdateOp op) : b(op.getLoc(), op), op(op) {}

  Value constant(int64_t value) {
    return arith::ConstantIndexOp::create(b, value);
  }

  Value enterLoop(int64_t trips) {
    auto loop =
        scf::ForOp::create(b, constant(0), constant(trips), constant(1));
    b.setInsertionPointToStart(loop.getBody());
    return loop.getInductionVar();
  }

  void enterIf(arith::CmpIPredicate predicate, Value x, Value y) {
    Value holds = arith::CmpIOp::create(b, predicate, x, y);
    b.setInsertionPoint(scf::IfOp::create(b, holds).thenYield());
  }

  /// Enters those whose `target` exists.
  void enterUpdates() {
    source = enterLoop(op.getIndices().getType().getDimSize(0));
    target = arith::IndexCastOp::create(
        b, b.getIndexType(),
        memref::LoadOp::create(b, op.getIndices(), source));
    enterIf(arith::CmpIPredicate::ult, target,
            constant(op.getDest().getType().getDimSize(op.getDim())));
  }

  /// Whatever `point` has along the op's dimension is ignored.
  void update(SmallVector<Value> point) {
    point[op.getDim()] = source;
    Value value = memref::LoadOp::create(b, op.getUpdates(), point);
    point[op.getDim()] = target;
    if (op.getReduction())
      value = arith::getReductionOp(
          getKind(), b, b.getLoc(),
          memref::LoadOp::create(b, op.getDest(), point), value);
    memref::StoreOp::create(b, value, op.getDest(), point);
  }

  ImplicitLocOpBuilder b;
  Value source, target;

private:
  arith::AtomicRMWKind getKind() {
    using enum arith::AtomicRMWKind;
    bool isFloat = isa<FloatType>(op.getDest().getType().getElementType());
    if (op.getReduction() == Reduction::Min)
      return isFloat ? minimumf : mins;
    if (op.getReduction() == Reduction::Max)
      return isFloat ? maximumf : maxs;
    return isFloat ? addf : addi;
  }

  IndexUpdateOp op;
};
} // namespace

void mlir::commfuse::lowerToLoops(IndexUpdateOp op) {
  UpdateEmitter emitter(op);
  SmallVector<Value> point;
  for (auto [dim, size] : llvm::enumerate(op.getDest().getType().getShape())) {
    if (dim == op.getDim())
      emitter.enterUpdates();
    point.push_back(dim == op.getDim() ? Value() : emitter.enterLoop(size));
  }
  emitter.update(point);
  op.erase();
}

void mlir::commfuse::lowerForThread(IndexUpdateOp op, Value thread) {
  UpdateEmitter emitter(op);
  SmallVector<int64_t> basis(op.getDest().getType().getShape());
  basis[op.getDim()] = op.countOwners();
  SmallVector<Value> point =
      affine::AffineDelinearizeIndexOp::create(emitter.b, thread, basis)
          .getResults();
  emitter.enterUpdates();
  Value owner = arith::RemUIOp::create(emitter.b, emitter.target,
                                       emitter.constant(op.countOwners()));
  emitter.enterIf(arith::CmpIPredicate::eq, owner, point[op.getDim()]);
  emitter.update(point);
  op.erase();
}
