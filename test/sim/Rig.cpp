//===- Rig.cpp - Runs PTX on a fresh simulated machine --------------------===//

#include "Rig.h"

#include "core/Error.h"

#include <bit>
#include <map>
#include <numeric>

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

cu::TensorMap Rig::encode(const Tiling &tiling) {
  using Type = cu::TensorMapType;
  static const std::map<uint32_t, Type> types = {{1, Type::UInt8},
                                                 {2, Type::UInt16},
                                                 {4, Type::UInt32},
                                                 {8, Type::UInt64}};
  std::array<uint64_t, 5> strides;
  std::inclusive_scan(tiling.dims.begin(), tiling.dims.end(), strides.begin(),
                      std::multiplies(), uint64_t{tiling.elementBytes});
  const uint32_t steps[] = {1, 1, 1, 1, 1};
  cu::TensorMap map;
  check(driver.tensorMapEncodeTiled(
      &map, types.at(tiling.elementBytes), tiling.rank,
      reinterpret_cast<void *>(tiling.address), tiling.dims.data(),
      strides.data(), tiling.box.data(), steps, cu::TensorMapInterleave::None,
      cu::TensorMapSwizzle(std::bit_width(tiling.swizzleBytes / 32)),
      cu::TensorMapPromotion::None, cu::TensorMapFill::Zero));
  return map;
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
