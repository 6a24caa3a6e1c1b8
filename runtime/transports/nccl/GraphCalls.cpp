//===- GraphCalls.cpp - Whether graphs make the same NCCL calls -----------===//

#include "transports/nccl/GraphCalls.h"

namespace commfuse::runtime::cuda {

constexpr char kKernels[] = R"(
.version 8.0
.target sm_80
.address_size 64
.visible .entry post_call(.param .u64 pair, .param .u64 call, .param .u64 host)
{
  .reg .b64 %pair, %call;
  ld.param.u64 %pair, [pair];
  ld.param.u64 %call, [call];
  st.global.u64 [%pair], %call;
  neg.s64 %call, %call;
  st.global.u64 [%pair+8], %call;
  ret;
}
.visible .entry check_call(.param .u64 pair, .param .u64 failure,
                           .param .u64 host)
{
  .reg .pred %agrees;
  .reg .b64 %pair, %highest, %lowest, %failure, %host;
  ld.param.u64 %pair, [pair];
  ld.global.u64 %highest, [%pair];
  ld.global.u64 %lowest, [%pair+8];
  neg.s64 %lowest, %lowest;
  setp.eq.u64 %agrees, %highest, %lowest;
  @%agrees ret;
  ld.param.u64 %failure, [failure];
  ld.param.u64 %host, [host];
  st.relaxed.sys.global.u64 [%host], %failure;
  membar.sys;
  trap;
})";

GraphCalls::GraphCalls(Gpu &gpu, const Alarm &alarm)
    : gpu(gpu), alarm(alarm), memory(gpu),
      pair(memory.upload(std::vector<uint64_t>(2))),
      module(nullptr, gpu.driver.moduleUnload) {
  cu::Module loaded;
  gpu.check(gpu.driver.moduleLoadData(&loaded, kKernels), "load a kernel");
  module.reset(loaded);
  gpu.check(gpu.driver.moduleGetFunction(&post, loaded, "post_call"),
            "load a kernel");
  gpu.check(gpu.driver.moduleGetFunction(&check, loaded, "check_call"),
            "load a kernel");
}

void GraphCalls::launch(cu::Function kernel, uint64_t word) const {
  uint64_t words[] = {pair, word, alarm.hostFailure()};
  void *parameters[] = {&words[0], &words[1], &words[2]};
  gpu.check(gpu.driver.launchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, gpu.stream(),
                                    parameters, nullptr),
            "launch a kernel");
}

void GraphCalls::warmUp(Communicator &communicator, const Op &op) {
  isWarm = true;
  communicator.enqueueMaxima(op, pair, 2, gpu.stream());
}

void GraphCalls::compare(Communicator &communicator, const Op &op,
                         uint64_t id) {
  if (std::ranges::count(compared, &communicator))
    return;
  compared.push_back(&communicator);
  launch(post, std::bit_cast<uint64_t>(call));
  communicator.enqueueMaxima(op, pair, 2, gpu.stream());
  launch(check, (id + 1) << abi::kFailedOpShift | abi::kOutOfStep);
}

} // namespace commfuse::runtime::cuda
