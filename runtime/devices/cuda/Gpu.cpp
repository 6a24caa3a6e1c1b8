//===- Gpu.cpp - One rank's context, stream and memory --------------------===//

#include "devices/cuda/Gpu.h"

#include "core/Error.h"

namespace commfuse::runtime::cuda {

Gpu::Gpu(const cu::Driver &driver, int ordinal)
    : driver(driver), description(describeGpu(driver, ordinal)),
      mainStream(nullptr, driver.streamDestroy),
      transferStream(nullptr, driver.streamDestroy) {
  check(driver.devicePrimaryCtxRetain(&context, description.device),
        "open the GPU");
  cu::Result entered = enter();
  try {
    check(entered, "use the GPU");
    mainStream = createStream();
    transferStream = createStream();
    current = mainStream.get();
  } catch (...) {
    mainStream.reset();
    if (entered == cu::Result::Success)
      leave();
    driver.devicePrimaryCtxRelease(description.device);
    throw;
  }
}

Gpu::~Gpu() {
  mainStream.reset();
  transferStream.reset();
  leave();
  driver.devicePrimaryCtxRelease(description.device);
}

void Gpu::leave() const {
  cu::Context left;
  driver.ctxPopCurrent(&left);
}

void Gpu::moveTo(cu::Stream other) {
  bool wasCapturing = isCapturing();
  cu::Stream before = std::exchange(current, other);
  // No event can cross the border of a graph.
  if (!wasCapturing && !isCapturing())
    order(before, other, createEvent().get());
}

Owned<cu::Stream> Gpu::createStream() const {
  cu::Stream created;
  check(driver.streamCreate(&created, cu::kStreamNonBlocking),
        "create a stream");
  return {created, driver.streamDestroy};
}

Owned<cu::Event> Gpu::createEvent() const {
  cu::Event created;
  check(driver.eventCreate(&created, cu::kEventDisableTiming),
        "create an event");
  return {created, driver.eventDestroy};
}

void Gpu::follow(cu::Stream waiter, cu::Event event) const {
  check(driver.streamWaitEvent(waiter, event, 0), "wait for an event");
}

void Gpu::order(cu::Stream first, cu::Stream waiter, cu::Event event) const {
  check(driver.eventRecord(event, first), "record an event");
  follow(waiter, event);
}

bool Gpu::isCapturing() const {
  cu::CaptureStatus status;
  check(driver.streamIsCapturing(stream(), &status), "query a stream");
  return status != cu::CaptureStatus::None;
}

Owned<cu::GraphExec> Gpu::capture(const std::function<void()> &enqueue) const {
  // Virtual ranks on other threads go on with what a capture forbids.
  check(driver.streamBeginCapture(stream(), cu::CaptureMode::ThreadLocal),
        "capture a call");
  std::exception_ptr error;
  try {
    enqueue();
  } catch (...) {
    error = std::current_exception();
  }
  cu::Graph captured = nullptr;
  cu::Result ended = driver.streamEndCapture(stream(), &captured);
  Owned<cu::Graph> graph(captured, driver.graphDestroy);
  if (error)
    std::rethrow_exception(error);
  check(ended, "capture a call");
  cu::GraphExec executable;
  check(driver.graphInstantiate(&executable, graph.get(), 0), "build a graph");
  return {executable, driver.graphExecDestroy};
}

bool Gpu::mayFree() const {
  return !hasFailed || (driver.streamQuery(stream()) == cu::Result::Success &&
                        driver.streamQuery(transfer()) == cu::Result::Success);
}

void Gpu::copy(Address to, Address from, size_t bytes, cu::Stream on) const {
  check(driver.memcpyAsync(to, from, bytes, on), "copy on the GPU");
}

void Gpu::copyRows(Address to, size_t toPitch, Address from, size_t fromPitch,
                   size_t rowBytes, size_t rows) const {
  if (std::max(toPitch, fromPitch) > description.maxPitch) {
    for (size_t row = 0; row < rows; ++row)
      copy(to + row * toPitch, from + row * fromPitch, rowBytes, stream());
    return;
  }
  // Unlike the 2-D copy, this one takes unaligned pitches within one GPU.
  cu::StridedCopy copy{
      .from = {.start = from, .pitch = fromPitch, .rows = rows},
      .to = {.start = to, .pitch = toPitch, .rows = rows},
      .rowBytes = rowBytes,
      .rows = rows};
  check(driver.memcpy3DAsync(&copy, stream()), "copy on the GPU");
}

void Gpu::clear(Address start, size_t bytes) const {
  check(driver.memsetD8Async(start, 0, bytes, stream()), "clear GPU memory");
}

void Gpu::upload(Address to, const void *from, size_t bytes) const {
  check(driver.memcpyHtoDAsync(to, from, bytes, stream()), "copy to the GPU");
}

void Gpu::download(void *to, Address from, size_t bytes) const {
  check(driver.memcpyDtoHAsync(to, from, bytes, stream()), "copy from the GPU");
}

Allocations::~Allocations() {
  if (gpu.mayFree())
    for (Address address : addresses)
      gpu.driver.memFree(address);
}

Address Allocations::allocate(size_t bytes) {
  cu::DevicePtr address;
  gpu.check(gpu.driver.memAlloc(&address, bytes),
            concat("allocate ", bytes, " bytes on the GPU"));
  addresses.insert(address);
  return address;
}

void Allocations::free(Address address) {
  // An error here is that of earlier work, which the next call reports.
  if (gpu.mayFree() && addresses.erase(address))
    gpu.driver.memFree(address);
}

PinnedWords::PinnedWords(const Gpu &gpu, size_t count) : gpu(gpu) {
  void *memory = nullptr;
  gpu.check(gpu.driver.memHostAlloc(&memory, count * sizeof(uint64_t),
                                    cu::kHostAllocDeviceMap),
            "pin memory for the GPU");
  words = static_cast<uint64_t *>(memory);
  std::fill_n(words, count, 0);
  gpu.check(gpu.driver.memHostGetDevicePointer(&start, memory, 0),
            "pin memory for the GPU");
}

PinnedWords::~PinnedWords() {
  if (gpu.mayFree())
    gpu.driver.memFreeHost(words);
}

} // namespace commfuse::runtime::cuda
