//===- EventClock.h - Times from events on a GPU's streams ------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_EVENTCLOCK_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_EVENTCLOCK_H

#include "core/StreamClock.h"
#include "devices/cuda/Gpu.h"

namespace commfuse::runtime::cuda {

/// `wait` returns when the rank's stream is idle. `lookups` may be null.
std::unique_ptr<StreamClock> createEventClock(const Gpu &gpu,
                                              cu::Stream lookups,
                                              std::function<void()> wait);

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_EVENTCLOCK_H
