//===- TableKernel.h - Launch a kernel with many operands -------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_TABLEKERNEL_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_TABLEKERNEL_H

#include "devices/cuda/Kernels.h"

namespace commfuse::runtime::cuda {

inline const schema::Kernel &
getKernel(const Op &op, const std::optional<schema::Kernel> &kernel) {
  if (!kernel)
    fail(op.describe(), " lacks one of its kernels");
  return *kernel;
}

/// Passes the operands of one op to its kernels, as TablesAbi.h says.
class TableOperands {
public:
  TableOperands(Allocations &memory, const Kernels &kernels, const Op &op,
                const schema::TableKernels &specs)
      : inlined(abi::countInlineOperands(op.operandCount)) {
    if (op.operandCount <= inlined) {
      words.resize(inlined);
      return;
    }
    words.resize(alignUp(op.operandCount, abi::kMostInlineOperands));
    spill = kernels.load(getKernel(op, specs.spill));
    spilled = memory.allocate(words.size() * sizeof(uint64_t));
  }

  /// For the launches that follow on the same stream.
  void set(const OpCall &call) {
    for (size_t i = 0; i < call.op.operandCount; ++i)
      words[i] = call[i];
    for (size_t first = 0; spill && first < words.size();
         first += abi::kMostInlineOperands) {
      spill->add(spilled + first * sizeof(uint64_t));
      for (uint64_t word :
           std::span(words).subspan(first, abi::kMostInlineOperands))
        spill->add(word);
      spill->launch();
    }
  }

  template <typename Parameters>
  void launch(Kernel &kernel, Parameters parameters, size_t blocks) const {
    parameters.operands = spilled;
    kernel.add(parameters);
    for (uint64_t word : std::span(words).first(inlined))
      kernel.add(word);
    kernel.launch(blocks);
  }

private:
  size_t inlined;
  std::vector<uint64_t> words;
  std::optional<Kernel> spill;
  Address spilled = 0;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_TABLEKERNEL_H
