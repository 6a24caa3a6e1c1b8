//===- Alarm.cpp - How the host learns of a GPU's failures ----------------===//

#include "devices/cuda/Alarm.h"

namespace commfuse::runtime::cuda {

constexpr char kTrapKernel[] = R"(
.version 8.0
.target sm_80
.address_size 64
.visible .entry trap_if_set(.param .u64 address)
{
  .reg .pred %is_set;
  .reg .b64 %address, %word;
  ld.param.u64 %address, [address];
  ld.relaxed.sys.global.u64 %word, [%address];
  setp.ne.u64 %is_set, %word, 0;
  @%is_set trap;
  ret;
})";

Alarm::Alarm(Gpu &gpu)
    : gpu(gpu), words(gpu, kWords), memory(gpu),
      state(
          memory.upload(std::vector{abi::FaultState{0, words.onGpu(kFault)}})),
      module(nullptr, gpu.driver.moduleUnload) {
  words[kAlwaysSet] = 1;
  cu::Module loaded;
  gpu.check(gpu.driver.moduleLoadData(&loaded, kTrapKernel), "load a kernel");
  module.reset(loaded);
  gpu.check(gpu.driver.moduleGetFunction(&trapKernel, loaded, "trap_if_set"),
            "load a kernel");
}

void Alarm::launchTrap(Address word, cu::Stream stream) const {
  void *parameters[] = {&word};
  gpu.check(gpu.driver.launchKernel(trapKernel, 1, 1, 1, 1, 1, 1, 0, stream,
                                    parameters, nullptr),
            "launch a kernel");
}

void Alarm::overtake(const std::function<void(cu::Stream)> &enqueue) const {
  constexpr Milliseconds kPatience(1000);
  try {
    Owned<cu::Stream> stream = gpu.createStream();
    enqueue(stream.get());
    for (Backoff backoff;
         backoff.elapsed() < kPatience &&
         gpu.driver.streamQuery(stream.get()) == cu::Result::NotReady;)
      backoff.pause();
  } catch (const Error &) {
    // The context has ended already, and with it the rank's work.
    return;
  }
}

void Alarm::trap() const {
  overtake(
      [&](cu::Stream stream) { launchTrap(words.onGpu(kAlwaysSet), stream); });
}

void Alarm::stopUpdates() const {
  if (fault() == 0)
    setWord(state, abi::kGaveUp);
}

void Alarm::setWord(Address word, uint64_t value) const {
  overtake([&](cu::Stream stream) {
    gpu.driver.memcpyHtoDAsync(word, &value, sizeof(value), stream);
  });
}

} // namespace commfuse::runtime::cuda
