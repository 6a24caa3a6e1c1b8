//===- AllReduceData.h - An all-reduce kernel's operands --------*- C++ -*-===//
//
// The algorithms see one run of 16-byte vectors. Each tensor starts a new
// vector, and zeros fill up its last.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_ALLREDUCEDATA_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_ALLREDUCEDATA_H

#include "Kernels.h"
#include "Target/KernelBuilder.h"

namespace mlir::commfuse::kernel {

class AllReduceData {
public:
  static constexpr int64_t kVectorBytes = 16;

  /// The most vectors of any call.
  static int64_t countMostVectors(const AllReduceSpec &spec);

  AllReduceData(KernelBuilder &b, const AllReduceSpec &spec);

  VectorType getVectorType() const { return type; }
  /// In this call, as 64 bits like every vector's number.
  Int countVectors() const { return firstVectors.back(); }
  /// The op's operands, in the manifest's order.
  Ptr getOperand(size_t index);

  Value loadInput(Int vector);

  /// Stores all results. `getReduced` is called once for each vector, by some
  /// thread of the grid.
  void storeResults(function_ref<Value(Int)> getReduced);
  /// The same for some vectors, by this block. With a norm they are whole rows.
  void storeResults(Int begin, Int end, int64_t atOnce,
                    function_ref<Value(Int)> getReduced);
  /// Several tensors, or odd sizes, make each access long.
  int64_t limitAtOnce(int64_t wanted) const {
    return hasWholeVectors() && spec.parts.size() == 1 ? wanted : 2;
  }

private:
  /// The address of a vector, and how many elements its tensor has from there.
  std::pair<Ptr, Int> locate(size_t firstOperand, Int vector);
  bool hasWholeVectors() const;
  void storeResult(Int vector, Value value);
  void normalizeRow(Int row, function_ref<Value(Int)> getReduced);
  Value sumOverBlock(Value value);

  KernelBuilder &b;
  const AllReduceSpec &spec;
  VectorType type;
  /// Of each part; `firstVectors` has one more.
  SmallVector<Int> elements, firstVectors;
};

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_ALLREDUCEDATA_H
