//===- GpuDevice.cpp - A rank on a real or simulated GPU ------------------===//

#include "devices/cuda/GpuDevice.h"

#include "devices/cuda/GpuProgram.h"
#include "devices/cuda/GpuSteps.h"
#include "devices/cuda/GpuTrials.h"

namespace commfuse::runtime::cuda {
namespace {

/// Where two streams share a queue, one virtual rank's work can get stuck
/// behind another's that waits for it.
void checkQueues(const Platform &platform, const RankSetup &setup) {
  bool hasSideStream =
      std::ranges::any_of(setup.program.manifest.ops, [&](const Op &op) {
        return std::ranges::any_of(
            op.schedule->alternatives, [&](const schema::Alternative &each) {
              return (!each.isSpare ||
                      wantsTuning(setup.program.manifest, setup.options)) &&
                     usesSideQueue(op, each);
            });
      });
  int ranks = setup.bootstrap.size, streams = ranks * (hasSideStream ? 3 : 2);
  if (ranks == 1 || streams <= platform.hardwareQueues)
    return;
  fail(ranks, " virtual ranks need ", streams, " hardware queues, and ",
       streams > kMostHardwareQueues
           ? concat("a GPU has at most ", kMostHardwareQueues)
           : concat("this process has ", platform.hardwareQueues,
                    "; set CUDA_DEVICE_MAX_CONNECTIONS=", kMostHardwareQueues,
                    " before CUDA starts"));
}

class GpuDevice final : public Device {
public:
  GpuDevice(const ContextSetup &setup, Platform platform)
      : context(setup, std::move(platform)), memory(gpu) {
    gpu.leave();
  }

  ~GpuDevice() override {
    gpu.enter();
    monitor.stopWatching();
  }

  void enter() noexcept override { gpu.enter(); }
  void leave() noexcept override { gpu.leave(); }

  std::unique_ptr<Executable> load(const RankSetup &setup) override {
    if (setup.options.shareGpu)
      checkQueues(context.platform, setup);
    gpu.callIsCaptured = false;
    context.communicators.setWarmingUp(true);
    std::unique_ptr<Executable> loaded =
        loadProgram(context, setup, tuneOnGpu(context, setup, *this));
    context.communicators.setWarmingUp(false);
    return loaded;
  }

  Address allocate(size_t bytes) override { return memory.allocate(bytes); }
  void free(Address address) override { memory.free(address); }

  void copyToDevice(Address to, const void *from, size_t bytes) override {
    gpu.upload(to, from, bytes);
    // If `from` is pinned, the copy has only been enqueued.
    monitor.awaitCopy();
  }

  void copyToHost(void *to, Address from, size_t bytes) override {
    gpu.download(to, from, bytes);
    monitor.awaitCopy();
  }

  void announceCall(CallId call) override { monitor.announce(call); }
  void wait() override { monitor.wait(); }

  void noteCallersWaits() override { monitor.noteCallersWaits(); }
  void *stream() const override { return gpu.stream(); }
  void setStream(void *stream) override {
    gpu.moveTo(static_cast<cu::Stream>(stream));
  }
  void setGemmOptions(GemmOptions options) override {
    gpu.gemmOptions = options;
  }

  void disconnect() override {
    monitor.stopWatching();
    context.setup.bootstrap.barrier();
    context.communicators.close();
  }

  void abandon() noexcept override {
    monitor.halt("the rank has failed");
    monitor.stopWatching();
  }

private:
  GpuContext context;
  Gpu &gpu = context.gpu;
  Monitor &monitor = context.monitor;
  Allocations memory;
};

} // namespace

std::unique_ptr<Device> createDevice(const ContextSetup &setup,
                                     Platform platform) {
  return std::make_unique<GpuDevice>(setup, std::move(platform));
}

} // namespace commfuse::runtime::cuda
