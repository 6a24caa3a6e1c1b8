//===- Checks.h - Checks of what callers pass in ----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_API_CHECKS_H
#define COMMFUSE_RUNTIME_API_CHECKS_H

#include "core/Device.h"

namespace commfuse::runtime {

void checkOptions(const Manifest &manifest, const CommfuseRankOptions &options);

/// Collective: compares the ranks' programs and options.
void checkRanksAgree(const Manifest &manifest,
                     const CommfuseRankOptions &options, Bootstrap &bootstrap);

/// Returns the batch.
int64_t checkTypes(const FunctionSpec &function,
                   std::span<const CommfuseTensor> arguments,
                   std::span<const CommfuseTensor> results);

/// The bytes of an argument or result.
struct TensorRange {
  Address start, end;
  uint32_t index;
  bool isResult;
};

/// Only arguments may share bytes. `ranges` is space to work in.
void checkApart(const FunctionSpec &function, int64_t batch,
                std::span<const CommfuseTensor> arguments,
                std::span<const CommfuseTensor> results,
                std::vector<TensorRange> &ranges);

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_API_CHECKS_H
