//===- MemoryEntries.cpp - Allocations and copies -------------------------===//

#include "sim/driver/Entries.h"
#include "sim/driver/Session.h"

#include <algorithm>
#include <cstring>
#include <thread>

namespace commfuse::runtime::sim {

/// A blocking copy has no caller to time it out.
constexpr std::chrono::seconds kBlockingCopyPatience{120};

static void requireRange(Session &session, cu::DevicePtr address,
                         size_t bytes) {
  GlobalMemory &memory = session.machine.world.memory;
  if (bytes && !memory.find(address, bytes).region)
    refuse(cu::Result::InvalidValue, "out-of-bounds copy of ", bytes,
           " bytes: ", memory.explain(address));
}

static cu::Result enqueueCopy(cu::Stream stream,
                              std::initializer_list<cu::DevicePtr> ends,
                              size_t bytes,
                              const std::shared_ptr<CopyOperation> &copy) {
  return callSession([&](Session &session) {
    for (cu::DevicePtr address : ends)
      requireRange(session, address, bytes);
    session.enqueue(stream, copy);
  });
}

static cu::Result memAlloc(cu::DevicePtr *address, size_t bytes) {
  return callSession(
      [&](Session &session) { *address = session.allocate(bytes).base; });
}

static cu::Result memFree(cu::DevicePtr address) {
  return callSession([&](Session &session) {
    if (address && !session.machine.world.memory.free(address))
      refuse(cu::Result::InvalidValue, hex(address),
             " is not the start of a live allocation");
  });
}

static cu::Result memsetAsync(cu::DevicePtr to, unsigned char value,
                              size_t bytes, cu::Stream stream) {
  auto fill = [=](TaskMemory &memory) {
    std::ranges::fill(memory.write(to, bytes), std::byte{value});
  };
  return enqueueCopy(stream, {to}, bytes,
                     std::make_shared<CopyOperation>("memset", fill));
}

static cu::Result copyOnDevice(cu::DevicePtr to, cu::DevicePtr from,
                               size_t bytes, cu::Stream stream, bool isKernel) {
  auto copy = [=](TaskMemory &memory) {
    if (to != from && to < from + bytes && from < to + bytes)
      fail("the source and target of a memcpy overlap at ",
           hex(std::max(to, from)));
    std::span<const std::byte> source = memory.read(from, bytes);
    std::ranges::copy(source, memory.write(to, bytes).begin());
  };
  auto operation = std::make_shared<CopyOperation>("memcpy", copy);
  operation->isKernel = isKernel;
  return enqueueCopy(stream, {to, from}, bytes, operation);
}

cu::Result copyWithKernel(cu::DevicePtr to, cu::DevicePtr from, size_t bytes,
                          cu::Stream stream) {
  return copyOnDevice(to, from, bytes, stream, /*isKernel=*/true);
}

static cu::Result writeValue(cu::Stream stream, cu::DevicePtr to,
                             uint32_t value, unsigned) {
  auto write = [=](TaskMemory &memory) {
    std::memcpy(memory.write(to, sizeof(value)).data(), &value, sizeof(value));
  };
  return enqueueCopy(stream, {to}, sizeof(value),
                     std::make_shared<CopyOperation>("write value", write));
}

/// The host's own accesses are not checked.
static void addPinnedEntries(cu::Driver &driver) {
  driver.memHostAlloc = [](void **host, size_t bytes, unsigned) {
    return callSession([&](Session &session) {
      Region &region = session.allocate(bytes);
      session.pinned[ *host = region.bytes.data()] = region.base;
    });
  };
  static constexpr auto kAddressOf = [](Session &session, void *host) {
    if (!session.pinned.contains(host))
      refuse(cu::Result::InvalidValue, "the memory is not from memHostAlloc");
    return session.pinned[host];
  };
  driver.memHostGetDevicePointer = [](cu::DevicePtr *address, void *host,
                                      unsigned) {
    return callSession(
        [&](Session &session) { *address = kAddressOf(session, host); });
  };
  driver.memFreeHost = [](void *host) {
    return callSession([&](Session &session) {
      session.machine.world.memory.free(kAddressOf(session, host));
      session.pinned.erase(host);
    });
  };
}

static cu::Result memcpyFromHost(cu::DevicePtr to, const void *from,
                                 size_t bytes, cu::Stream stream) {
  auto staged = std::make_shared<std::vector<std::byte>>();
  auto copy = [=](TaskMemory &memory) {
    std::ranges::copy(*staged, memory.write(to, bytes).begin());
  };
  return callSession([&](Session &session) {
    requireRange(session, to, bytes);
    std::copy_n(static_cast<const std::byte *>(from), bytes,
                std::back_inserter(*staged));
    session.enqueue(stream,
                    std::make_shared<CopyOperation>("memcpy from host", copy));
  });
}

static cu::Result memcpyToHost(void *to, cu::DevicePtr from, size_t bytes,
                               cu::Stream stream) {
  auto copy = std::make_shared<CopyOperation>(
      "memcpy to host", [=](TaskMemory &memory) {
        std::ranges::copy(memory.read(from, bytes),
                          static_cast<std::byte *>(to));
      });
  cu::Result result = enqueueCopy(stream, {from}, bytes, copy);
  for (bool done = false; result == cu::Result::Success && !done;) {
    result = callSession([&](Session &session) {
      session.advance();
      done = copy->done;
      session.machine.hostKnows.join(copy->finishedAt);
      if (!done && session.machine.stuckFor() > kBlockingCopyPatience)
        session.failMachine(describeDeadlock(session.machine.describeWaits()));
    });
    if (!done)
      std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return result;
}

void addMemoryEntries(cu::Driver &driver) {
  driver.memAlloc = memAlloc;
  driver.memFree = memFree;
  driver.memsetD8Async = memsetAsync;
  driver.memcpyAsync = [](cu::DevicePtr to, cu::DevicePtr from, size_t bytes,
                          cu::Stream stream) {
    return copyOnDevice(to, from, bytes, stream,
                        bytes < cu::kLeastEngineCopyBytes);
  };
  driver.streamWriteValue32 = writeValue;
  addPinnedEntries(driver);
  driver.memcpyHtoDAsync = memcpyFromHost;
  driver.memcpyDtoHAsync = memcpyToHost;
}

} // namespace commfuse::runtime::sim
