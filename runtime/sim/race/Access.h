//===- Access.h - One memory access, as the race check sees it --*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_SIM_RACE_ACCESS_H
#define COMMFUSE_RUNTIME_SIM_RACE_ACCESS_H

#include "sim/Lanes.h"
#include "sim/race/Clock.h"

namespace commfuse::runtime::sim {

/// Weak marks an access that is not strong at any scope.
enum class Scope : uint8_t { Block, Cluster, Gpu, System, Weak };
constexpr unsigned kScopeCount = 4;

/// ReadOnly is the cache behind ld.global.nc, which is emptied between kernels.
/// CpAsync is the generic proxy, for the writes of cp.async.
enum class Proxy : uint8_t { Generic, Async, Multicast, ReadOnly, CpAsync };

enum class Effect : uint8_t { Read, Write, Update };

/// Who performs an access. A warp's is over once any lane has got past it.
enum class Performer : uint8_t { Threads, Warp };

/// The stamp of an asynchronous access that nobody has yet waited for.
constexpr Tick kInFlight = ~Tick{0};

/// The bit-fields keep it at 32 bytes. g++ 12 rejects defaults for them.
struct Access {
  /// A warp, a stream, or asynchronous work.
  Agent agent;
  Tick tick = 0;
  /// Of a warp; else none.
  LaneMask lanes = 0;
  uint32_t line : 22;
  /// The thread that began asynchronous work.
  uint32_t issuer : 10;
  /// Identifies the kernel or copy in reports.
  uint32_t origin = 0;
  /// Which bytes of a granule of shadow memory.
  uint16_t bytes = 0;
  uint8_t gpu = 0;
  Effect effect = Effect::Read;
  Scope scope = Scope::Weak;
  Proxy proxy = Proxy::Generic;
  /// In blocks, which are consecutive.
  uint8_t clusterSize = 1;
  /// The issuer's block within its cluster.
  uint8_t issuerRank : 4;
  Performer performer : 1;
  /// A store of the value that was there.
  bool redundant : 1;

  /// The index of the first block of the cluster.
  unsigned clusterStart() const {
    return agent.blockIndex() / clusterSize * clusterSize;
  }
  Agent cluster() const {
    return agent.isStream() ? agent : agent.stream().withBlock(clusterStart());
  }
  unsigned block() const {
    return agent.isAsync() ? clusterStart() + issuerRank : agent.blockIndex();
  }
  /// Within the block.
  unsigned thread() const {
    return agent.isAsync() ? issuer
                           : agent.warpIndex() * kWarpSize + firstLane(lanes);
  }
  bool writes() const { return effect != Effect::Read; }
  bool isStrong() const { return scope != Scope::Weak; }

  bool operator==(const Access &) const = default;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_RUNTIME_SIM_RACE_ACCESS_H
