//===- CallersCommunicator.cpp - Meeting over the caller's NCCL -----------===//

#include "transports/nccl/CallersCommunicator.h"

#include "core/Error.h"
#include "core/Interruption.h"

namespace commfuse::runtime::cuda {

CallersCommunicator::CallersCommunicator(const cu::Driver &driver,
                                         const nccl::Api &api, nccl::Comm comm,
                                         Milliseconds patience)
    : api(api), comm(comm), patience(patience) {
  check(api.commUserRank(comm, &rank));
  check(api.commCount(comm, &size));
  check(api.commCuDevice(comm, &ordinal));
  memory.emplace(gpu.emplace(driver, ordinal));
  gpu->leave();
}

CallersCommunicator::~CallersCommunicator() { gpu->enter(); }

void CallersCommunicator::check(nccl::Result result) const {
  if (result != nccl::Result::Success && result != nccl::Result::InProgress)
    fail("cannot use the caller's NCCL communicator: ",
         api.getErrorString(result));
}

void CallersCommunicator::await() const {
  for (Backoff backoff;; backoff.pause()) {
    nccl::Result state;
    check(api.commGetAsyncError(comm, &state));
    check(state);
    if (state == nccl::Result::Success)
      if (cu::Result result = gpu->driver.streamQuery(gpu->stream());
          result != cu::Result::NotReady)
        return gpu->check(result, "wait for the GPU");
    Interruption::check();
    if (backoff.elapsed() > patience)
      fail("not every rank of the NCCL communicator has come within ",
           patience.count(), " ms");
  }
}

void CallersCommunicator::allGather(const void *own, void *all, size_t bytes) {
  gpu->check(gpu->enter(), "use the GPU");
  struct Leave {
    ~Leave() { gpu.leave(); }
    const Gpu &gpu;
  } leave{*gpu};
  if (bufferBytes < bytes * size)
    buffer = memory->allocate(bufferBytes = bytes * size);
  Address input = buffer + rank * bytes;
  // Until the waits below have ended, the stream may be stuck.
  gpu->hasFailed = true;
  gpu->upload(input, own, bytes);
  check(api.allGather(toPointer(input), toPointer(buffer), bytes,
                      nccl::DataType::I8, comm, gpu->stream()));
  await();
  gpu->download(all, buffer, bytes * size);
  await();
  gpu->hasFailed = false;
}

} // namespace commfuse::runtime::cuda
