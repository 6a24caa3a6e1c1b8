//===- AllReduces.h - The times of the all-reduce algorithms ----*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_ALLREDUCES_H
#define COMMFUSE_COSTMODEL_ALLREDUCES_H

#include "commfuse/CostModel/CostModel.h"

namespace mlir::commfuse {

/// The earlier wins a tie.
constexpr Algorithm kAlgorithms[] = {Algorithm::OneShot, Algorithm::Push,
                                     Algorithm::TwoShot, Algorithm::Multimem,
                                     Algorithm::Library};
/// These sum in rank order, whatever the size.
constexpr ArrayRef<Algorithm> kDeterministicAlgorithms(kAlgorithms, 3);

/// One all-reduce, at any size.
struct AllReduceModel {
  static AllReduceModel of(AllReduceOpInterface op, const CostModel &model);

  /// Empty if `algorithm` can run it on the target, at some size.
  std::string explainUnavailable(Algorithm algorithm) const;
  /// Those of `algorithms` that can.
  SmallVector<Algorithm> keepAvailable(ArrayRef<Algorithm> algorithms) const;

  /// The time is infinite if `algorithm` cannot take so many bytes.
  Exchange predict(Algorithm algorithm, int64_t bytes) const;

  /// Whether the library's time is.
  bool isMeasured(int64_t bytes) const {
    return findMeasuredUs(Algorithm::Library, bytes).has_value();
  }
  std::optional<double> findMeasuredUs(Algorithm algorithm,
                                       int64_t bytes) const;

  /// The one of `candidates` that delays the program least, given
  /// `independentUs` of other work that can run meanwhile. Measured ones come
  /// first. Without them, the library has the model's error in its favour.
  Algorithm choose(ArrayRef<Algorithm> candidates, int64_t bytes,
                   double independentUs = 0) const;
  /// The choices for messages of `unitBytes` times 1 to `mostUnits`.
  AlgorithmsAttr chooseForEachSize(ArrayRef<Algorithm> candidates,
                                   int64_t unitBytes, int64_t mostUnits) const;

  const TargetProfile &profile;
  int64_t members, nodes;
  Reduction reduction;
  Type element;
  /// How many of the input and the result lie outside the symmetric buffer.
  int64_t stagingCopies = 2;
  bool hasNorm = false;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_ALLREDUCES_H
