//===- Rank.cpp - One rank of a running program ---------------------------===//

#include "api/Rank.h"

#include "core/Faults.h"
#include "cpu/CpuDevice.h"
#include "cuda/GpuDevice.h"
#include "sim/doubles/SimPlatform.h"

#include <nlohmann/json.hpp>

namespace commfuse::runtime {
namespace {

std::unique_ptr<Device> createDevice(const RankSetup &setup) {
  if (setup.options.device == COMMFUSE_CPU)
    return cpu::createDevice(setup);
  return cuda::createDevice(setup, setup.options.device == COMMFUSE_SIM
                                       ? doubles::createSimPlatform(setup)
                                       : cuda::loadPlatform(setup.options));
}

int countRunningRanks(const Program &program,
                      const CommfuseRankOptions &options) {
  return options.emulatedLinkGbPerS != 0 ? 1 : program.manifest.ranks;
}

} // namespace

Rank::Rank(std::shared_ptr<const Program> loaded,
           const CommfuseRankOptions &given)
    : program(std::move(loaded)), options(given),
      connection(options, countRunningRanks(*program, options)),
      bootstrap(options.rank, countRunningRanks(*program, options),
                connection.allGather) {
  constexpr int64_t kDefaultTimeoutMs = 60'000;
  if (options.timeoutMs == 0)
    options.timeoutMs = kDefaultTimeoutMs;
  try {
    checkOptions(program->manifest, options);
    checkRanksAgree(program->manifest, options, bootstrap);
    device =
        createDevice({*program, options, bootstrap, hosts.emplace(bootstrap),
                      connection.network ? &*connection.network : nullptr});
    allocateArenas();
    bootstrap.barrier();
  } catch (const std::exception &error) {
    bootstrap.abandon(error.what());
    throw;
  }
}

void Rank::allocateArenas() {
  DeviceScope scope(*device);
  scratch = device->allocateScratch(
      std::max<size_t>(program->manifest.scratchBytes(), 1));
  constants = allocate(program->constants.size());
  copyToDevice(constants, program->constants.data(), program->constants.size());
}

template <typename Work>
void Rank::runOrFail(Work work) {
  if (failure)
    fail("the rank has already failed: ", *failure);
  DeviceScope scope(*device);
  try {
    work();
  } catch (const std::exception &error) {
    failure = error.what();
    hadBadInput = dynamic_cast<const BadInput *>(&error);
    // The others may still be finishing the exchange that tells them of it.
    if (!hadBadInput)
      device->abandon();
    throw;
  }
}

template <typename Work>
void Rank::runTraced(Trace::Subject subject, Work work) {
  if (trace)
    trace->record(subject, work);
  else
    work();
}

Trace::Subject Rank::describeCurrent() const {
  return {&program->manifest.functions[current.function], nullptr,
          current.batch};
}

void Rank::Overlap::add(const Op &op) {
  if (op.isAsync)
    ++starts;
  else if (op.kind == OpKind::Wait)
    ++waits;
  else if (starts != waits && op.communicates())
    fail(op.describe(), " comes between the start of an async op and its wait");
  else if (starts != waits)
    ++opsBetween;
}

void Rank::Exchanges::add(const Op &op) {
  counts += !op.exchange.tables.empty();
  payloads += op.kind == OpKind::AllToAll || !op.exchange.parts.empty();
  votes += op.kind == OpKind::AllToAllV && op.exchange.parts.empty();
}

int32_t Rank::runOp(void *rank, int32_t op, const uint64_t *operands) {
  Rank &self = *static_cast<Rank *>(rank);
  try {
    const std::vector<Op> &ops = self.program->manifest.ops;
    if (static_cast<size_t>(op) >= ops.size())
      fail("the program asks for op ", op, ", which its manifest lacks");
    OpCall call(ops[op], self.current.batch, operands);
    if (call.batch > call.op.maxBatch)
      fail(call.op.describe(), " has a smaller max_batch than its function");
    self.overlap.add(call.op);
    self.exchanges.add(call.op);
    self.runTraced({nullptr, &call.op, call.batch},
                   [&] { self.device->runOp(call); });
    return 0;
  } catch (...) {
    self.opError = std::current_exception();
    return 1;
  }
}

void Rank::bind(std::string_view name,
                std::span<const CommfuseTensor> arguments,
                std::span<const CommfuseTensor> results) {
  const std::vector<FunctionSpec> &functions = program->manifest.functions;
  auto function = std::ranges::find(functions, name, &FunctionSpec::name);
  if (function == functions.end())
    fail("the program has no function '", name, "'");
  next.batch = checkTypes(*function, arguments, results);
  next.function = function - functions.begin();

  next.buffers.clear();
  for (std::span<const CommfuseTensor> tensors : {arguments, results})
    for (const CommfuseTensor &tensor : tensors)
      next.buffers.push_back(tensor.data);
  next.buffers.push_back(toPointer(scratch));
  next.buffers.push_back(toPointer(constants));
  // With many small tables, this check would be a good part of a repeated call.
  if (next == current)
    return;
  checkApart(*function, next.batch, arguments, results, ranges);
  std::swap(current, next);
}

void Rank::runCurrent() {
  int32_t status = program->entries[current.function](
      runOp, this, current.buffers.data(), options.rank, current.batch);
  if (opError)
    std::rethrow_exception(opError);
  if (status != 0)
    fail(program->manifest.functions[current.function].name,
         " failed with status ", status);
  if (overlap.starts != overlap.waits)
    fail("the program has left an async op without its wait");
  device->endCall();
}

void Rank::call(std::string_view function,
                std::span<const CommfuseTensor> arguments,
                std::span<const CommfuseTensor> results) {
  bind(function, arguments, results);
  runOrFail([&] {
    device->announceCall(current.function, current.batch);
    runTraced(describeCurrent(), [&] { runCurrent(); });
  });
}

int Rank::capture(std::string_view function,
                  std::span<const CommfuseTensor> arguments,
                  std::span<const CommfuseTensor> results) {
  bind(function, arguments, results);
  runOrFail([&] {
    std::function<void()> replay = device->capture([this, call = current] {
      current = call;
      runCurrent();
    });
    captured.emplace_back(
        describeCurrent(),
        [this, replay, function = current.function, batch = current.batch] {
          device->announceCall(function, batch);
          replay();
        });
  });
  return captured.size() - 1;
}

void Rank::replay(int number) {
  if (static_cast<size_t>(number) >= captured.size())
    fail("this rank has no captured call ", number);
  runOrFail([&] {
    runTraced(captured[number].first, std::cref(captured[number].second));
  });
}

void Rank::wait() {
  runOrFail([&] { device->wait(); });
}

void Rank::setStream(void *stream) {
  if (options.device != COMMFUSE_CPU &&
      toAddress(stream) == cu::kStreamPerThread)
    fail("a rank cannot use the per-thread default stream, since NCCL enqueues "
         "from a thread of its own");
  if (stream != device->stream())
    runOrFail([&] { device->setStream(stream); });
}

void Rank::disconnect() {
  if (hadBadInput) {
    DeviceScope scope(*device);
    device->abandon();
  }
  if (failure)
    return;
  runOrFail([&] {
    try {
      device->wait();
    } catch (const BadInput &) {
      device->abandon();
      throw;
    }
    device->disconnect();
  });
}

Address Rank::allocate(size_t bytes) {
  DeviceScope scope(*device);
  return device->allocate(std::max<size_t>(bytes, 1));
}

void Rank::free(Address address) {
  if (address == 0)
    return;
  wait();
  DeviceScope scope(*device);
  if (!device->free(address))
    fail("the address to free is not from commfuseAllocate on this rank");
}

void Rank::copyToDevice(Address to, const void *from, size_t bytes) {
  runOrFail([&] {
    device->wait();
    if (bytes != 0)
      device->copyToDevice(to, from, bytes);
  });
}

void Rank::copyToHost(void *to, Address from, size_t bytes) {
  // The caller may want to save its embedding tables.
  if (hadBadInput && bytes != 0) {
    DeviceScope scope(*device);
    return device->copyToHost(to, from, bytes);
  }
  runOrFail([&] {
    device->wait();
    if (bytes != 0)
      device->copyToHost(to, from, bytes);
  });
}

const std::string &Rank::report() {
  DeviceScope scope(*device);
  nlohmann::json object;
  device->report(object);
  object["async"] = {{"starts", overlap.starts},
                     {"waits", overlap.waits},
                     {"ops_between", overlap.opsBetween}};
  object["all_to_all"] = {{"count_exchanges", exchanges.counts},
                          {"payload_exchanges", exchanges.payloads},
                          {"votes", exchanges.votes}};
  return latestReport = object.dump();
}

void Rank::startTrace() {
  if (trace)
    fail("the rank's trace has already started");
  runOrFail([&] { trace.emplace(device->createClock()); });
}

const std::string &Rank::finishTrace() {
  if (!trace)
    fail("the rank's trace has not started");
  runOrFail([&] {
    latestTrace = trace->finish(program->manifest, options);
    trace.reset();
  });
  return latestTrace;
}

} // namespace commfuse::runtime
