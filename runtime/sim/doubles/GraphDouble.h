//===- GraphDouble.h - A double of CUDA graphs ------------------*- C++ -*-===//
//
// A graph is the list of the calls that were captured, with their arguments
// frozen. A capture refuses whatever would allocate, wait or touch pageable
// memory, and work on other streams must have joined the first by its end.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_DOUBLES_GRAPHDOUBLE_H
#define COMMFUSE_RUNTIME_SIM_DOUBLES_GRAPHDOUBLE_H

#include "sim/Simulator.h"

namespace commfuse::runtime::doubles {

/// The simulator's driver, with the functions for graphs.
const cu::Driver &getDriverWithGraphs();

/// Calls `enqueue`, which adds work to `stream`: now, or at every launch of the
/// graph if the stream is being captured.
cu::Result enqueueOrCapture(cu::Stream stream,
                            std::function<cu::Result()> enqueue);

/// The same for a task of one part.
inline cu::Result enqueueTask(cu::Stream stream, const sim::HostTask &task) {
  return enqueueOrCapture(stream, [=] {
    return sim::enqueueTaskPart(stream, std::make_shared<sim::HostTask>(task));
  });
}

} // namespace commfuse::runtime::doubles

#endif // COMMFUSE_RUNTIME_SIM_DOUBLES_GRAPHDOUBLE_H
