//===- Basis.h - What kind of figure a rank's times are ---------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_BASIS_H
#define COMMFUSE_RUNTIME_CORE_BASIS_H

#include "commfuse-rt/Runtime.h"

namespace commfuse::runtime {

inline const char *describeBasis(const CommfuseRankOptions &options) {
  if (options.device == COMMFUSE_CPU)
    return "measured on cpu";
  if (options.device == COMMFUSE_SIM)
    return "simulated";
  if (options.emulatedLinkGbPerS != 0)
    return "measured on one GPU with an emulated link";
  return options.shareGpu ? "measured on virtual ranks" : "measured on GPUs";
}

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_BASIS_H
