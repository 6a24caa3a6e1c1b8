//===- TableKernel.h - What the kernels of table ops share ------*- C++ -*-===//
//
// TablesAbi.h says what each takes and does.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_TABLEKERNEL_H
#define COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_TABLEKERNEL_H

#include "Kernels.h"
#include "Target/KernelBuilder.h"

#include "commfuse-rt/TablesAbi.h"

namespace mlir::commfuse::kernel {

/// Returns the kernel of that name, which `generate` makes on first use.
using KernelCache = function_ref<KernelAttr(
    const Twine &name, function_ref<KernelAttr(const Destination &)> generate)>;

/// These give a step's `kernels`, named as in schema::TableKernels.
NamedAttrList generateKernels(sched::ExchangeOp op, KernelCache cache);
NamedAttrList generateKernels(sched::EmbeddingOp op, KernelCache cache);
/// Empty unless the operands are too many to be parameters.
NamedAttrList generateSpillKernel(size_t operands, KernelCache cache);

class TableKernel {
protected:
  /// Where a struct of parameters has what all have.
  struct Fields {
    template <typename Parameters>
    static Fields of() {
      return {sizeof(Parameters), offsetof(Parameters, op),
              offsetof(Parameters, operands), offsetof(Parameters, fault)};
    }

    size_t end, op, operands, fault;
  };

  TableKernel(const Destination &to, Fields fields, int64_t inlineOperands,
              int64_t threads);

  Ptr reserveShared(int64_t bytes);
  KernelAttr describeLaunch(int64_t blocks) const;

  /// The address of the op's operand.
  Int getOperand(Int index);
  /// A 64-bit field of one of the runtime's arrays.
  Int loadField(Ptr entry, size_t offset);
  /// An element of a tensor of `bytes`-wide integers, as 64 bits.
  Int loadIndex(Int tensor, Int bytes, Int index);

  /// Sums of counts have 32 bits, and saturate as TablesAbi.h says.
  Int toCount(Int index);
  Int addCounts(Int first, Int second);
  struct Sums {
    /// Up to and with this thread's count, and of all.
    Int running, total;
  };
  Sums sumInWarp(Int count);
  Sums sumInBlock(Int count);
  /// The 32-bit `getCount` of the numbers from `first` to `end`, for one
  /// thread.
  Int sumStrided(Int first, Int end, int64_t step,
                 function_ref<Int(Int)> getCount);

  Int max(Int first, Int second);
  /// A fault word where `isBad`, or else zero.
  Int encodeFault(Int isBad, abi::Fault kind, Int table, Int rank);
  void raiseFault(Int word);
  Int loadFault();

  KernelBuilder b;

private:
  StringAttr name;
  Fields fields;
  int64_t sharedBytes = 0;
  Ptr operands, warpTotals;
};

} // namespace mlir::commfuse::kernel

#endif // COMMFUSE_LIB_CONVERSION_SCHEDTOTILE_TABLEKERNEL_H
