//===- AllReduceData.cpp - An all-reduce kernel's operands ----------------===//

#include "AllReduceData.h"
#include "Reduce.h"

using namespace mlir;
using namespace mlir::commfuse;
using namespace mlir::commfuse::kernel;
using ::commfuse::abi::CollectiveParameters;

int64_t AllReduceData::countMostVectors(const AllReduceSpec &spec) {
  int64_t bytes = getElementBytes(spec.element);
  int64_t vectors = 0;
  for (int64_t part : spec.parts)
    vectors += llvm::divideCeil(
        part / spec.maxBatch * spec.getLargestBatch() * bytes, kVectorBytes);
  return vectors;
}

AllReduceData::AllReduceData(KernelBuilder &b, const AllReduceSpec &spec)
    : b(b), spec(spec),
      type(VectorType::get({kVectorBytes / getElementBytes(spec.element)},
                           spec.element)),
      firstVectors{b.i64(0)} {
  Int batch = b.batch(offsetof(CollectiveParameters, batch), spec.maxBatch);
  for (int64_t part : spec.parts) {
    elements.push_back(batch * (part / spec.maxBatch));
    firstVectors.push_back(firstVectors.back() +
                           elements.back().divideCeil(type.getNumElements()));
  }
}

Ptr AllReduceData::getOperand(size_t index) {
  return b.pointerParameter(sizeof(CollectiveParameters) +
                            index * sizeof(uint64_t));
}

bool AllReduceData::hasWholeVectors() const {
  return llvm::all_of(spec.parts, [&](int64_t part) {
    return part / spec.maxBatch % type.getNumElements() == 0;
  });
}

std::pair<Ptr, Int> AllReduceData::locate(size_t firstOperand, Int vector) {
  Ptr tensor = getOperand(firstOperand);
  Int first = firstVectors[0], size = elements[0];
  for (size_t part : llvm::seq<size_t>(1, elements.size())) {
    Int isEarlier = vector < firstVectors[part];
    tensor = b.select(isEarlier, tensor, getOperand(firstOperand + part));
    first = isEarlier.select(first, firstVectors[part]);
    size = isEarlier.select(size, elements[part]);
  }
  return {tensor + (vector - first) * kVectorBytes,
          size - (vector - first) * type.getNumElements()};
}

Value AllReduceData::loadInput(Int vector) {
  auto [from, left] = locate(0, vector);
  if (hasWholeVectors())
    return b.load(type, from);
  return b.emitChoice(
      left < type.getNumElements(), type,
      [&] {
        SmallVector<Value> scalars;
        for (int64_t index : llvm::seq(type.getNumElements()))
          scalars.push_back(b.loadOrZero(
              spec.element, from + index * getElementBytes(spec.element),
              b.i64(index) < left));
        return b.createVector(scalars);
      },
      [&] { return b.load(type, from); });
}

void AllReduceData::storeResult(Int vector, Value value) {
  auto [to, left] = locate(spec.parts.size(), vector);
  auto storeSome = [&] {
    for (int64_t index : llvm::seq(type.getNumElements()))
      b.emitIf(b.i64(index) < left, [&] {
        b.store(LLVM::ExtractElementOp::create(b, value, Value(b.i32(index))),
                to + index * getElementBytes(spec.element));
      });
  };
  if (hasWholeVectors())
    return b.store(value, to);
  b.emitIf(left < type.getNumElements(), storeSome,
           [&] { b.store(value, to); });
}

void AllReduceData::storeResults(function_ref<Value(Int)> getReduced) {
  if (!spec.norm)
    return b.forEachInGrid(countVectors(), [&](Int vector) {
      storeResult(vector, getReduced(vector));
    });
  b.emitFor(b.block().wide(), elements[0] / spec.norm.getColumns(),
            b.numBlocks().wide(),
            [&](Int row) { normalizeRow(row, getReduced); });
}

void AllReduceData::storeResults(Int begin, Int end, int64_t atOnce,
                                 function_ref<Value(Int)> getReduced) {
  if (!spec.norm)
    return b.forEachInTeam(
        begin, end, atOnce, type, getReduced,
        [&](Int vector, Value value) { storeResult(vector, value); });
  int64_t perRow = spec.norm.getColumns() / type.getNumElements();
  b.emitFor(begin / perRow, end / perRow, b.i64(1),
            [&](Int row) { normalizeRow(row, getReduced); });
}

/// Every thread adds the same terms in the same order.
Value AllReduceData::sumOverBlock(Value value) {
  Type f32 = b.getF32Type();
  for (int64_t distance = kWarpSize / 2; distance > 0; distance /= 2)
    value = LLVM::FAddOp::create(
        b, value, b.shuffle(NVVM::ShflKind::bfly, value, distance));
  int64_t bytes = getElementBytes(f32);
  b.emitIf(b.lane().equals(0),
           [&] { b.store(value, b.sharedMemory() + b.warp() * bytes); });
  b.syncTeam();
  Value total =
      reduce(b, Reduction::Sum, b.numThreads() / kWarpSize, [&](int64_t warp) {
        return b.load(f32, b.sharedMemory() + warp * bytes);
      });
  b.syncTeam();
  return total;
}

void AllReduceData::normalizeRow(Int row, function_ref<Value(Int)> getReduced) {
  enum Operand { Residual = 1, Weight, Bias };
  NormAttr norm = spec.norm;
  size_t sumOperand = Bias + norm.getBias();
  int64_t columns = norm.getColumns(), perRow = columns / type.getNumElements();
  VectorType wide = type.clone(b.getF32Type()),
             residualType = norm.getWideResidual() ? wide : type,
             weightType = norm.getWideWeight() ? wide : type;
  auto inRow = [&](size_t operand, VectorType stored, Int column) {
    return getOperand(operand) +
           (row * perRow + column) * getSizeInBytes(stored);
  };
  auto real = [&](double value) -> Value {
    return LLVM::ConstantOp::create(b, b.getF32FloatAttr(value));
  };
  auto splat = [&](Value value) {
    return b.createVector(SmallVector<Value>(type.getNumElements(), value));
  };

  // Beyond the row's end, a thread holds zeros.
  SmallVector<std::pair<Int, Value>> held;
  for (int64_t first = 0; first < perRow; first += b.numThreads()) {
    Int column = b.thread().wide() + first;
    held.emplace_back(column, b.emitIfOrZero(column < perRow, wide, [&] {
      Value residual =
          widen(b, b.load(residualType, inRow(Residual, residualType, column)));
      Value reduced = widen(b, getReduced(row * perRow + column));
      Value sum = LLVM::FAddOp::create(b, reduced, residual);
      b.store(narrow(b, sum, residualType),
              inRow(sumOperand, residualType, column));
      return sum;
    }));
  }
  auto findMean = [&](bool ofSquares) -> Value {
    Value total = real(0);
    for (auto [column, sum] : held)
      total = LLVM::vector_reduce_fadd::create(
          b, b.getF32Type(), total,
          ofSquares ? LLVM::FMulOp::create(b, sum, sum) : sum);
    total = sumOverBlock(total);
    return LLVM::FMulOp::create(b, total, real(1.0 / columns));
  };
  if (norm.getCentered()) {
    Value means = splat(findMean(/*ofSquares=*/false));
    for (auto &[column, sum] : held) {
      Value deviation = LLVM::FSubOp::create(b, sum, means);
      sum = LLVM::SelectOp::create(b, Value(column < perRow), deviation, sum);
    }
  }

  Value mean = findMean(/*ofSquares=*/true);
  Value padded =
      LLVM::FAddOp::create(b, mean, real(norm.getEpsilon().getValueAsDouble()));
  Value factors = splat(LLVM::CallIntrinsicOp::create(
                            b, b.getF32Type(),
                            b.getStringAttr("llvm.nvvm.rsqrt.approx.f"), padded)
                            .getResult(0));
  for (auto [column, sum] : held)
    b.emitIf(column < perRow, [&] {
      auto loadRow = [&](Operand operand) {
        return widen(b,
                     b.loadInvariant(weightType,
                                     getOperand(operand) +
                                         column * getSizeInBytes(weightType)));
      };
      Value weight = loadRow(Weight);
      if (norm.getPlusOne())
        weight = LLVM::FAddOp::create(b, weight, splat(real(1)));
      Value scaled = LLVM::FMulOp::create(
          b, LLVM::FMulOp::create(b, sum, factors), weight);
      if (norm.getBias())
        scaled = LLVM::FAddOp::create(b, scaled, loadRow(Bias));
      b.store(narrow(b, scaled, type), inRow(sumOperand + 1, type, column));
    });
}
