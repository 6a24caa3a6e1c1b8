//===- Rig.h - Runs PTX on a fresh simulated machine ------------*- C++ -*-===//

#ifndef COMMFUSE_TEST_SIM_RIG_H
#define COMMFUSE_TEST_SIM_RIG_H

#include "sim/Simulator.h"
#include "sim/ptx/Syntax.h"

namespace commfuse::runtime::sim {

struct Grid {
  Dim3 blocks = {1, 1, 1}, threads = {1, 1, 1};
  unsigned sharedBytes = 0;
};

/// A dense tensor, and the box that TMA moves. Dimensions go innermost first.
struct Tiling {
  cu::DevicePtr address = 0;
  uint32_t elementBytes = 1, swizzleBytes = 0, rank = 1;
  std::array<uint32_t, 5> box = {};
  std::array<uint64_t, 5> dims = {};
};

/// Each GPU has one stream. A call that the driver refuses throws.
class Rig {
public:
  explicit Rig(const Options &options = {});

  static void check(cu::Result result);

  /// Runs `call` in the context of `gpu`, and checks its result.
  void on(int gpu, const std::function<cu::Result()> &call);

  cu::DevicePtr allocate(int gpu, size_t bytes);
  /// The data has arrived on return.
  cu::DevicePtr upload(int gpu, const void *data, size_t bytes);
  void download(void *data, cu::DevicePtr from, size_t bytes);

  template <typename T>
  cu::DevicePtr upload(int gpu, const std::vector<T> &values) {
    return upload(gpu, values.data(), values.size() * sizeof(T));
  }

  template <typename T = uint32_t>
  std::vector<T> download(cu::DevicePtr from, size_t count) {
    std::vector<T> values(count);
    download(values.data(), from, count * sizeof(T));
    return values;
  }

  cu::TensorMap encode(const Tiling &tiling);

  cu::Function load(int gpu, const std::string &ptx, const char *name);
  void launch(int gpu, cu::Function function, const Grid &grid,
              void **parameters);

  /// Runs all work. Returns nothing, the report of a failed check, or "stuck:"
  /// and who waits for what.
  std::string finish();

  const cu::Driver &driver = getDriver();
  std::vector<cu::Stream> streams;

private:
  Lease lease;
};

} // namespace commfuse::runtime::sim

#endif // COMMFUSE_TEST_SIM_RIG_H
