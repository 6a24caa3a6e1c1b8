//===- Rig.cpp - Runs PTX on a fresh simulated machine --------------------===//

#include "Rig.h"

#include "core/Error.h"

namespace commfuse::runtime::sim {

static std::string explain(cu::Result result) {
  const char *text = nullptr;
  getDriver().getErrorString(result, &text);
  return text;
}

Rig::Rig(const Options &options)
    : streams(options.gpus), lease(acquire(options)) {
  for (int gpu = 0; gpu < options.gpus; ++gpu)
    on(gpu, [&] {
      return driver.streamCreate(&streams[gpu], cu::kStreamNonBlocking);
    });
}

void Rig::check(cu::Result result) {
  if (result != cu::Result::Success)
    fail(explain(result));
}

void Rig::on(int gpu, const std::function<cu::Result()> &call) {
  cu::Context context = nullptr;
  check(driver.devicePrimaryCtxRetain(&context, gpu));
  check(driver.ctxPushCurrent(context));
  cu::Result result = call();
  check(driver.ctxPopCurrent(&context));
  check(result);
}

cu::DevicePtr Rig::allocate(int gpu, size_t bytes) {
  cu::DevicePtr address = 0;
  on(gpu, [&] { return driver.memAlloc(&address, bytes); });
  return address;
}

cu::DevicePtr Rig::upload(int gpu, const void *data, size_t bytes) {
  cu::DevicePtr address = allocate(gpu, bytes);
  on(gpu,
     [&] { return driver.memcpyHtoDAsync(address, data, bytes, nullptr); });
  on(gpu, [&] { return driver.streamQuery(nullptr); });
  return address;
}

void Rig::download(void *data, cu::DevicePtr from, size_t bytes) {
  on(0, [&] { return driver.memcpyDtoHAsync(data, from, bytes, nullptr); });
}

cu::Function Rig::load(int gpu, const std::string &ptx, const char *name) {
  cu::Module module = nullptr;
  cu::Function function = nullptr;
  on(gpu, [&] { return driver.moduleLoadData(&module, ptx.c_str()); });
  check(driver.moduleGetFunction(&function, module, name));
  return function;
}

void Rig::launch(int gpu, cu::Function function, const Grid &grid,
                 void **parameters) {
  auto [blocks, threads, sharedBytes] = grid;
  check(driver.funcSetAttribute(
      function, cu::FunctionAttribute::MaxDynamicSharedSizeBytes, sharedBytes));
  check(driver.launchKernel(function, blocks[0], blocks[1], blocks[2],
                            threads[0], threads[1], threads[2], sharedBytes,
                            streams[gpu], parameters, nullptr));
}

std::string Rig::finish() {
  for (cu::Stream stream : streams) {
    cu::Result result = driver.streamQuery(stream);
    if (result == cu::Result::NotReady)
      return "stuck:\n" + describeWaits();
    if (result != cu::Result::Success)
      return explain(result);
  }
  return "";
}

} // namespace commfuse::runtime::sim
