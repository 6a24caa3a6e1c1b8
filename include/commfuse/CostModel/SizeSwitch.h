//===- SizeSwitch.h - The best choice for each size -------------*- C++ -*-===//

#ifndef COMMFUSE_COSTMODEL_SIZESWITCH_H
#define COMMFUSE_COSTMODEL_SIZESWITCH_H

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SmallVector.h"

namespace mlir::commfuse {

template <typename Choice>
struct SizeSwitch {
  /// `chooseAt` gives the best for each size from 1 to `most`.
  SizeSwitch(int64_t most, llvm::function_ref<Choice(int64_t)> chooseAt)
      : choices{chooseAt(1)} {
    // Strides of a quarter find each change, and bisection finds its place.
    for (int64_t low = 1; low < most;) {
      int64_t high = std::min(low + low / 4 + 1, most);
      if (chooseAt(high) != choices.back()) {
        high = *llvm::partition_point(
            llvm::seq(low + 1, high + 1),
            [&](int64_t size) { return chooseAt(size) == choices.back(); });
        limits.push_back(high - 1);
        choices.push_back(chooseAt(high));
      }
      low = high;
    }
  }

  llvm::SmallVector<Choice> choices;
  /// The last size of each choice but the last.
  llvm::SmallVector<int64_t> limits;
};

} // namespace mlir::commfuse

#endif // COMMFUSE_COSTMODEL_SIZESWITCH_H
