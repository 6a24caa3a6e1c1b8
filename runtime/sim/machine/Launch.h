//===- Launch.h - A kernel's grid of blocks ---------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_LAUNCH_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_LAUNCH_H

#include "sim/machine/Cluster.h"
#include "sim/machine/Stream.h"

namespace commfuse::runtime::sim {

class Launch : public Operation {
public:
  Launch(Stream &stream, std::shared_ptr<const Kernel> kernel,
         const LaunchShape &shape, std::vector<std::byte> parameters);

  Step step(Stream &stream) override;
  void describeWaits(const Stream &stream, std::ostream &out) const override;

  unsigned clusterSize() const { return kernel->bounds.cluster[0]; }

  World &world;
  Gpu &gpu;
  const Agent stream;
  const std::shared_ptr<const Kernel> kernel;
  const LaunchShape shape;
  std::vector<std::byte> parameters;
  const uint32_t origin;
  Counters &counters;
  /// What every thread knows when it starts.
  Clock known;

private:
  void start(const Stream &stream);
  bool admitCluster();
  void retire(size_t position);

  const Resources needs;
  /// Clusters that are not yet resident; the last goes first.
  std::vector<unsigned> waiting;
  std::vector<std::unique_ptr<Cluster>> resident;
  size_t currentCluster = Schedule::kNobody;
  bool started = false;
  Clock learned;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_LAUNCH_H
