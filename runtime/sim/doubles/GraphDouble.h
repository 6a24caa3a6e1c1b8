//===- GraphDouble.h - A double of CUDA graphs ------------------*- C++ -*-===//
//
// A graph is the list of the calls that were captured, with their arguments
// frozen. A capture refuses whatever would allocate, wait or touch pageable
// memory, and work on other streams must have joined the first by its end.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_DOUBLES_GRAPHDOUBLE_H
#define COMMFUSE_RUNTIME_SIM_DOUBLES_GRAPHDOUBLE_H

#include "cuda/Driver.h"

#include <functional>

namespace commfuse::runtime::doubles {

/// The simulator's driver, with the functions for graphs.
const cu::Driver &getDriverWithGraphs();

/// Calls `enqueue`, which adds work to `stream`: now, or at every launch of the
/// graph if the stream is being captured.
cu::Result enqueueOrCapture(cu::Stream stream,
                            std::function<cu::Result()> enqueue);

} // namespace commfuse::runtime::doubles

#endif // COMMFUSE_RUNTIME_SIM_DOUBLES_GRAPHDOUBLE_H
