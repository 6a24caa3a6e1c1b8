//===- Platform.h - Real GPUs and libraries, or simulated ones --*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_PLATFORM_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_PLATFORM_H

#include "commfuse-rt/Runtime.h"
#include "devices/cuda/BlasLt.h"
#include "transports/nccl/Nccl.h"

#include <chrono>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace commfuse::runtime::cuda {

constexpr int kMostHardwareQueues = 32;

/// All that differs between the devices `cuda` and `sim`.
struct Platform {
  const cu::Driver &driver;
  int gpu;
  std::function<const lt::Api &()> loadBlasLt;
  /// Empty if the ranks are in one process and address each other's memory.
  std::function<const nccl::Api &()> loadNccl;
  /// What NVIDIA recommends for Hopper.
  size_t blasWorkspaceBytes = 32 << 20;
  /// Streams beyond this many share queues, and hold each other up.
  int hardwareQueues = kMostHardwareQueues;

  /// These are set on the simulator only.
  std::shared_ptr<void> simulator;
  std::string (*describeWaits)() = nullptr;
  std::string (*countersAsJson)() = nullptr;
  size_t (*historyBytes)() = nullptr;
  /// It moves only while it is waited for, so no other time is a stall.
  std::chrono::nanoseconds (*stuckFor)() = nullptr;
  /// Ends the work of all ranks, and forgets a fault that it has met.
  void (*dropWork)() = nullptr;
  /// Null if ranks that share a process have no multicast.
  cu::Result (*createMulticast)(cu::DevicePtr *,
                                std::span<const cu::DevicePtr> members,
                                size_t bytes) = nullptr;
};

inline Platform loadPlatform(const CommfuseRankOptions &options) {
  constexpr int kDefaultQueues = 8;
  const char *queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  return {.driver = cu::loadDriver(),
          .gpu = options.gpu,
          .loadBlasLt = lt::load,
          .loadNccl = options.shareGpu || options.emulatedLinkGbPerS != 0
                          ? nullptr
                          : nccl::load,
          .hardwareQueues =
              queues ? std::min(std::atoi(queues), kMostHardwareQueues)
                     : kDefaultQueues};
}

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_PLATFORM_H
