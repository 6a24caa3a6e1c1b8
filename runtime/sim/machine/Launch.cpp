//===- Launch.cpp - A kernel's grid of blocks -----------------------------===//

#include "sim/machine/Launch.h"

#include <algorithm>
#include <numeric>

namespace commfuse::runtime::sim {

Launch::Launch(Stream &stream, std::shared_ptr<const Kernel> launched,
               const LaunchShape &shape, std::vector<std::byte> parameters)
    : world(stream.world), gpu(stream.gpu), stream(stream.agent),
      kernel(std::move(launched)), shape(shape),
      parameters(std::move(parameters)),
      origin(world.intern({kernel->name, shape.grid, shape.block})),
      counters(world.countersOf(kernel->name, gpu.ordinal)),
      needs(Resources::ofBlock(*kernel, shape)) {}

void Launch::start(const Stream &queue) {
  started = true;
  ++counters.launches;
  known = acrossAllProxies(queue.known);
  // CUDA promises no order: blocks start forwards, backwards or shuffled.
  waiting.resize(volumeOf(shape.grid) / clusterSize());
  std::iota(waiting.begin(), waiting.end(), 0);
  size_t order = world.schedule.below(3);
  if (order == 0)
    std::ranges::reverse(waiting);
  for (size_t count = waiting.size(); order == 2 && count > 1; --count)
    std::swap(waiting[count - 1], waiting[world.schedule.below(count)]);
}

bool Launch::admitCluster() {
  auto capacityOf = [&](const Resources &free) {
    return free.capacityFor(needs);
  };
  if (waiting.empty() ||
      std::transform_reduce(gpu.multiprocessors.begin(),
                            gpu.multiprocessors.end(), 0u, std::plus(),
                            capacityOf) < clusterSize())
    return false;
  std::vector<unsigned> chosen;
  while (chosen.size() < clusterSize()) {
    auto emptiest =
        std::ranges::max_element(gpu.multiprocessors, {}, capacityOf);
    emptiest->add(needs, -1);
    chosen.push_back(emptiest - gpu.multiprocessors.begin());
  }
  resident.push_back(std::make_unique<Cluster>(*this, waiting.back(), chosen));
  waiting.pop_back();
  return true;
}

void Launch::retire(size_t position) {
  // The stream's fact will hold by the time that anybody sees this clock. Added
  // now, it keeps out the facts about single blocks.
  Fact whole{stream};
  whole.upTo.fill(world.ticker.advance());
  learned.join(Clock({whole}));
  for (const auto &block : resident[position]->blocks) {
    gpu.multiprocessors[block->multiprocessor].add(needs, 1);
    learned.join(block->learned);
  }
  resident.erase(resident.begin() + position);
}

Step Launch::step(Stream &queue) {
  if (!started)
    start(queue);
  while (admitCluster()) {
  }
  Step result = world.schedule.stepOne(
      currentCluster, resident.size(),
      [&](size_t cluster) { return resident[cluster]->step(); });
  if (result != Step::Blocked)
    if (auto cluster = std::ranges::find_if(resident, &Cluster::isDone);
        cluster != resident.end())
      retire(cluster - resident.begin());
  done = resident.empty() && waiting.empty();
  if (done)
    queue.known.join(learned);
  return result;
}

void Launch::describeWaits(const Stream &, std::ostream &out) const {
  for (const auto &cluster : resident)
    cluster->describeWaits(out);
  if (!waiting.empty())
    out << "kernel '" << kernel->name << "', rank " << gpu.ordinal << ": "
        << waiting.size() * clusterSize() << " of " << volumeOf(shape.grid)
        << " blocks wait for room on a multiprocessor\n";
}

} // namespace commfuse::runtime::sim
