//===- RigLibrary.cpp - The test rig as C functions, for ctypes -----------===//
//
// Each returns an error message, which is empty on success.
//
//===----------------------------------------------------------------------===//

#include "Rig.h"

#include "core/Error.h"

#include <cstring>

namespace commfuse::runtime::sim {

static std::unique_ptr<Rig> rig;

static const char *attempt(const std::function<void()> &body) {
  static std::string message;
  message.clear();
  try {
    body();
  } catch (const Error &error) {
    message = error.what();
  }
  return message.c_str();
}

#pragma GCC visibility push(default)
extern "C" {

const char *rigOpen(uint64_t gpus, uint64_t seed) {
  return attempt([&] {
    rig.reset();
    rig = std::make_unique<Rig>(Options{.gpus = int(gpus), .seed = seed});
  });
}

const char *rigUpload(uint64_t gpu, const void *data, size_t bytes,
                      cu::DevicePtr *address) {
  return attempt([&] { *address = rig->upload(gpu, data, bytes); });
}

const char *rigDownload(void *data, cu::DevicePtr from, size_t bytes) {
  return attempt([&] { rig->download(data, from, bytes); });
}

const char *rigEncode(void *map, const Tiling *tiling) {
  return attempt([&] {
    cu::TensorMap encoded = rig->encode(*tiling);
    std::memcpy(map, &encoded, sizeof(encoded));
  });
}

const char *rigLaunch(uint64_t gpu, const char *ptx, const char *name,
                      const Grid *grid, void **parameters) {
  return attempt(
      [&] { rig->launch(gpu, rig->load(gpu, ptx, name), *grid, parameters); });
}

const char *rigFinish() {
  return attempt([] { fail(rig->finish()); });
}

} // extern "C"
#pragma GCC visibility pop

} // namespace commfuse::runtime::sim
