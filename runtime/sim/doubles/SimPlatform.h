//===- SimPlatform.h - Ranks on the simulator -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_DOUBLES_SIMPLATFORM_H
#define COMMFUSE_RUNTIME_SIM_DOUBLES_SIMPLATFORM_H

#include "core/Device.h"
#include "devices/cuda/Platform.h"

namespace commfuse::runtime::doubles {

/// The simulator, with the doubles in place of NVIDIA's libraries.
cuda::Platform createSimPlatform(const ContextSetup &setup);

} // namespace commfuse::runtime::doubles

#endif // COMMFUSE_RUNTIME_SIM_DOUBLES_SIMPLATFORM_H
