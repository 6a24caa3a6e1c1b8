//===- Block.h - A resident thread block ------------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_MACHINE_BLOCK_H
#define COMMFUSE_RUNTIME_SIM_MACHINE_BLOCK_H

#include "sim/machine/Barriers.h"

namespace commfuse::runtime::sim {

class Launch;

class Block {
public:
  Block(Launch &launch, unsigned index, unsigned multiprocessor);

  /// Throws if the block waits for nothing but itself.
  Step step();
  bool isDone() const { return liveWarps == 0; }

  void noteExit(const Warp &warp);

  void describeWaits(std::ostream &out) const;
  /// What a suspended warp waits for.
  std::string describeWait(const Warp &warp) const;
  std::string describePoll(const Poll &poll) const;

  Launch &launch;
  const unsigned index, multiprocessor;
  const Agent agent;
  Region shared;
  Barriers barriers;
  /// All that its exited warps knew.
  Clock learned;

private:
  std::vector<std::unique_ptr<Warp>> warps;
  size_t currentWarp = Schedule::kNobody;
  unsigned liveWarps;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_MACHINE_BLOCK_H
