//===- Reduce.cpp - Combining the members' vectors ------------------------===//

#include "Reduce.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;

static Value combine(KernelBuilder &b, Reduction reduction, Value x, Value y) {
  bool isFloat = isa<FloatType>(getElementTypeOrSelf(x));
  switch (reduction) {
  case Reduction::Sum:
  case Reduction::Avg:
    return isFloat ? Value(LLVM::FAddOp::create(b, x, y))
                   : LLVM::AddOp::create(b, x, y);
  case Reduction::Min:
    return isFloat ? Value(LLVM::MinimumOp::create(b, x, y))
                   : LLVM::SMinOp::create(b, x, y);
  case Reduction::Max:
    return isFloat ? Value(LLVM::MaximumOp::create(b, x, y))
                   : LLVM::SMaxOp::create(b, x, y);
  }
  llvm_unreachable("unknown reduction");
}

Value kernel::widen(KernelBuilder &b, Value vector) {
  if (!isa<BFloat16Type, Float16Type>(getElementTypeOrSelf(vector)))
    return vector;
  return LLVM::FPExtOp::create(
      b, cast<VectorType>(vector.getType()).clone(b.getF32Type()), vector);
}

Value kernel::narrow(KernelBuilder &b, Value vector, VectorType stored) {
  return vector.getType() == stored
             ? vector
             : LLVM::FPTruncOp::create(b, stored, vector);
}

Value kernel::reduce(KernelBuilder &b, Reduction reduction, int64_t members,
                     function_ref<Value(int64_t)> getTerm) {
  Value first = getTerm(0), total = widen(b, first);
  for (int64_t member : llvm::seq<int64_t>(1, members))
    total = combine(b, reduction, total, widen(b, getTerm(member)));
  if (reduction == Reduction::Avg) {
    auto working = cast<VectorType>(total.getType());
    Attribute count = b.getFloatAttr(working.getElementType(), members);
    total = LLVM::FDivOp::create(
        b, total,
        LLVM::ConstantOp::create(b, working,
                                 DenseElementsAttr::get(working, count)));
  }
  return total.getType() == first.getType()
             ? total
             : narrow(b, total, cast<VectorType>(first.getType()));
}
