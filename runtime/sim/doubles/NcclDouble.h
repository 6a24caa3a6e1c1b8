//===- NcclDouble.h - A double of NCCL --------------------------*- C++ -*-===//
//
// It computes real results in the order of the simulator's streams. Where NCCL
// would hang or corrupt data after a misuse, the double returns InvalidUsage,
// and getLastError names the rule that was broken.
//
//===----------------------------------------------------------------------===//

#ifndef COMMFUSE_RUNTIME_SIM_DOUBLES_NCCLDOUBLE_H
#define COMMFUSE_RUNTIME_SIM_DOUBLES_NCCLDOUBLE_H

#include "transports/nccl/Nccl.h"

#include <optional>
#include <utility>

namespace commfuse::runtime::doubles {

/// The library and the machine that the double stands for.
struct NcclModel {
  int version = nccl::makeVersion(2, 28, 9);
  bool symmetricMemory = true;
  bool multicast = true;
  /// GPUs fill the nodes in order, and 0 puts all in one. A communicator that
  /// spans nodes has no windows.
  int ranksPerNode = 0;
  /// Two GPUs that cannot address each other.
  std::optional<std::pair<int, int>> withoutPeerAccess;
  /// Makes pointers into windows lead to the wrong rank, as they might in a
  /// version whose structs have changed.
  bool misleadingWindows = false;
  /// Each communicator's call of this number, from 0, ends in a RemoteError.
  std::optional<int> failingCall;
  /// Each communicator's call of this number never ends.
  std::optional<int> stallingCall;
  /// If not, ranks that differ in a call wait for ever, as they may in NCCL.
  bool refusesMismatches = true;
  /// What fails late, as where a fabric's daemon is unwell.
  bool failsToRegister = false, failsToBindMulticast = false;
};

/// What the process has asked of the double so far, or still holds.
struct NcclUsage {
  int initializations = 0;
  /// One for each call on a communicator that does not block.
  int threads = 0;
  /// One for each communicator's first call with each algorithm.
  int connections = 0;
  int liveWindows = 0, liveAllocations = 0, liveMulticastObjects = 0;
};

NcclUsage getNcclUsage();

/// What ranks on `sim` get. Tests change it before they create ranks.
inline NcclModel defaultNcclModel;

/// There is one double per process, and `model` replaces the earlier one.
const nccl::Api &startNccl(const NcclModel &model);

} // namespace commfuse::runtime::doubles

#endif // COMMFUSE_RUNTIME_SIM_DOUBLES_NCCLDOUBLE_H
