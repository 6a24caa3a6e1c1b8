//===- Checks.h - Checks of what callers pass in ----------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_API_CHECKS_H
#define COMMFUSE_RUNTIME_API_CHECKS_H

#include "core/Device.h"

namespace commfuse::runtime {

void checkOptions(const Manifest &manifest, const CommfuseRankOptions &options);

/// Collective: compares the ranks' programs and options.
void checkRanksAgree(const RankSetup &setup);

/// Returns the batch.
int64_t checkCall(const FunctionSpec &function,
                  std::span<const CommfuseTensor> arguments,
                  std::span<const CommfuseTensor> results);

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_API_CHECKS_H
