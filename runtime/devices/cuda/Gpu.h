//===- Gpu.h - One rank's context, stream and memory ------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_DEVICES_CUDA_GPU_H
#define COMMFUSE_RUNTIME_DEVICES_CUDA_GPU_H

#include "core/Device.h"
#include "devices/cuda/Discovery.h"

#include <functional>
#include <future>
#include <memory>
#include <set>
#include <utility>

namespace commfuse::runtime::cuda {

/// A handle with the library function that destroys it.
template <typename Handle, typename Result = cu::Result>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>, Result (*)(Handle)>;

/// The constructor enters the context and the destructor leaves it, so that
/// the members of an owner are built and destroyed inside it.
class Gpu {
public:
  Gpu(const cu::Driver &driver, int ordinal);
  Gpu(const Gpu &) = delete;
  ~Gpu();

  cu::Result enter() const { return driver.ctxPushCurrent(context); }
  void leave() const;

  void check(cu::Result result, std::string_view action) const {
    cuda::check(driver, result, action);
  }

  /// Runs `work` in this context, on a thread that may outlive this object.
  template <typename Work>
  auto runDetached(Work work) const {
    std::packaged_task task([&driver = driver, context = context, work] {
      driver.ctxPushCurrent(context);
      return work();
    });
    auto outcome = task.get_future();
    std::thread(std::move(task)).detach();
    return outcome;
  }

  /// Where the rank's work is ordered.
  cu::Stream stream() const { return current; }
  /// Makes `other` that stream, with its later work after the rank's earlier.
  void moveTo(cu::Stream other);
  /// Carries the communication that overlaps with that work.
  cu::Stream transfer() const { return transferStream.get(); }

  /// Runs `enqueue` with `other` as `stream`.
  template <typename Enqueue>
  auto enqueueOn(cu::Stream other, Enqueue enqueue) {
    struct Restore {
      ~Restore() { stream = before; }
      cu::Stream &stream, before;
    } restore{current, std::exchange(current, other)};
    return enqueue();
  }

  Owned<cu::Stream> createStream() const;
  Owned<cu::Event> createEvent() const;
  /// Makes later work on `waiter` follow what `event` has last recorded.
  void follow(cu::Stream waiter, cu::Event event) const;
  /// Makes later work on `waiter` follow what is now on `first`.
  void order(cu::Stream first, cu::Stream waiter, cu::Event event) const;

  /// Whether work on the rank's stream goes into a graph, ours or the caller's.
  bool isCapturing() const;
  /// Returns what `enqueue` adds to the rank's stream, without running it.
  Owned<cu::GraphExec> capture(const std::function<void()> &enqueue) const;

  /// After a failure the streams may never drain, and a free would wait for
  /// them.
  bool mayFree() const;

  void copy(Address to, Address from, size_t bytes, cu::Stream on) const;
  void copyRows(Address to, size_t toPitch, Address from, size_t fromPitch,
                size_t rowBytes, size_t rows) const;
  void clear(Address start, size_t bytes) const;
  /// These two can block until the stream is idle, so wait for that first.
  void upload(Address to, const void *from, size_t bytes) const;
  void download(void *to, Address from, size_t bytes) const;

  template <typename T>
  T download(Address from) const {
    T value;
    download(&value, from, sizeof(T));
    return value;
  }

  const cu::Driver &driver;
  const GpuDescription description;
  GemmOptions gemmOptions;
  /// Whether the call that is being enqueued goes into a graph.
  bool callIsCaptured = false;
  /// Until this is set, the streams are known to be idle whenever memory goes.
  std::atomic<bool> hasFailed = false;

private:
  cu::Context context = nullptr;
  Owned<cu::Stream> mainStream, transferStream;
  cu::Stream current = nullptr;
};

/// Device memory that is freed with this object at the latest.
class Allocations {
public:
  explicit Allocations(const Gpu &gpu) : gpu(gpu) {}
  Allocations(const Allocations &) = delete;
  ~Allocations();

  Address allocate(size_t bytes);
  void free(Address address);
  void adopt(Address address) { addresses.insert(address); }

  /// A copy on the GPU. Zero if there are no entries.
  template <typename T>
  Address upload(const std::vector<T> &entries) {
    if (entries.empty())
      return 0;
    Address address = allocate(entries.size() * sizeof(T));
    gpu.upload(address, entries.data(), entries.size() * sizeof(T));
    return address;
  }

private:
  const Gpu &gpu;
  std::set<Address> addresses;
};

/// Zeroed words in the host's memory, which the GPU can address too.
class PinnedWords {
public:
  PinnedWords(const Gpu &gpu, size_t count);
  PinnedWords(const PinnedWords &) = delete;
  ~PinnedWords();

  std::atomic_ref<uint64_t> operator[](size_t index) const {
    return std::atomic_ref(words[index]);
  }
  Address onGpu(size_t index) const { return start + index * sizeof(uint64_t); }

private:
  const Gpu &gpu;
  uint64_t *words = nullptr;
  cu::DevicePtr start = 0;
};

} // namespace commfuse::runtime::cuda

#endif // COMMFUSE_RUNTIME_DEVICES_CUDA_GPU_H
