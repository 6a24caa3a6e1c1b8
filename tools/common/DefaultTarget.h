//===- DefaultTarget.h - The profile for this machine -----------*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_COMMON_DEFAULTTARGET_H
#define COMMFUSE_TOOLS_COMMON_DEFAULTTARGET_H

#include "commfuse-rt/Runtime.h"
#include "commfuse/Pipelines/Pipelines.h"

namespace mlir::commfuse {

inline std::string getDefaultTarget(bool forGpu) {
  if (!forGpu)
    return "host";
  // With no GPU here, the program is for the simulator or another machine.
  const char *found = commfuseFindGpuTarget();
  return found ? found : Choices().target;
}

} // namespace mlir::commfuse

#endif // COMMFUSE_TOOLS_COMMON_DEFAULTTARGET_H
