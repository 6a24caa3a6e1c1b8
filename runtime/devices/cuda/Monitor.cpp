//===- Monitor.cpp - Finds out that a GPU rank has failed -----------------===//

#include "devices/cuda/Monitor.h"

#include <condition_variable>
#include <cstdio>
#include <cstdlib>

namespace commfuse::runtime::cuda {

/// Lets a kernel's time-out, which knows the missing rank, come before ours.
constexpr Milliseconds kGrace(1000);
constexpr Milliseconds kWatchInterval(20);

/// A rank may never be destroyed, and the driver's errors then mean nothing.
static const std::atomic<bool> &isProcessEnding() {
  static std::atomic<bool> flag;
  [[maybe_unused]] static int registered = std::atexit([] { flag = true; });
  return flag;
}

Monitor::Monitor(Gpu &gpu, const Platform &platform, const ContextSetup &setup,
                 Communicators &communicators)
    : alarm(gpu), pulse(gpu), graphCalls(gpu, alarm), gpu(gpu),
      platform(platform), setup(setup), communicators(communicators),
      callLog(setup), progress(gpu, platform.simulator != nullptr,
                               [this] {
                                 checkHalted();
                                 callLog.check();
                                 checkHealth();
                               }),
      watchdog(std::bind_front(&Monitor::watch, this)) {
  if (setup.options.trapOnTimeout > 0)
    alarm.setTraps(true);
}

void Monitor::admit(const Manifest &manifest) {
  // The groups' other ranks do not exist, and so have no host.
  if (setup.emulatesPeers())
    return;
  for (const Op &op : manifest.ops)
    for (const Group &group : op.groups)
      callsSpanHosts |= setup.hosts.findDistantMember(group).has_value();
  for (const FunctionSpec &function : manifest.functions)
    kindsOfCall += function.maxBatch;
  if (remoteCalls || !callsSpanHosts || kindsOfCall < 2 || !platform.loadNccl)
    return;
  std::scoped_lock lock(looking);
  remoteCalls.emplace(gpu, setup, communicators);
}

Milliseconds Monitor::getPatience() const { return setup.timeout() + kGrace; }

template <typename Work>
void Monitor::stopOnBadInput(Work work) {
  try {
    work();
  } catch (const BadInput &reason) {
    callLog.stop(reason);
    // A neighbour may have stopped before calls that this rank has enqueued.
    if (gpu.driver.streamQuery(gpu.stream()) == cu::Result::NotReady) {
      if (failureWord)
        alarm.setWord(failureWord, abi::kGaveUp);
      alarm.stopUpdates();
      communicators.abort();
      if (!drain())
        fail(reason.what());
    }
    throw;
  }
}

void Monitor::announce(CallId call) {
  checkHalted();
  if (alarm.isRaised()) {
    if (gpu.isCapturing())
      fail("an earlier call has failed on the GPU");
    wait();
  }
  graphCalls.begin(call);
  call.isInGraph = graphCalls.isInUse() && gpu.isCapturing();
  try {
    callLog.add(call);
  } catch (const BadInput &) {
    wait();
    throw;
  }
  if (!remoteCalls || gpu.isCapturing())
    return;
  if (remoteCalls->isFull())
    await();
  remoteCalls->check();
  progress.mark(nullptr);
  remoteCalls->add(call);
  mark(&remoteCalls->op);
}

void Monitor::mark(const Op *op) {
  // An event in a graph cannot be queried.
  if (gpu.isCapturing())
    return;
  progress.mark(op);
  if (progress.isFull())
    await(Progress::kMarks / 2);
}

bool Monitor::drain() const {
  for (Backoff backoff; backoff.elapsed() < getPatience(); backoff.pause())
    if (cu::Result result = gpu.driver.streamQuery(gpu.stream());
        result != cu::Result::NotReady) {
      gpu.check(result, "wait for the GPU");
      return true;
    }
  return false;
}

void Monitor::awaitCopy() const {
  if (!drain())
    fail(describeStall(nullptr, getPatience()));
}

void Monitor::awaitSetUp() {
  constexpr Milliseconds kLeastPatience = std::chrono::minutes(2);
  await(std::max(setup.timeout(), kLeastPatience), 0);
}

void Monitor::await(Milliseconds patience, size_t marksLeft) {
  std::scoped_lock lock(looking);
  bool hasMoved = false;
  stopOnBadInput([&] {
    try {
      hasMoved = progress.wait(patience, marksLeft);
    } catch (const BadInput &) {
      throw;
    } catch (const Error &) {
      // After a trap, CUDA's own error says nothing.
      checkHalted();
      checkTimeOut(alarm.failure(), alarm.fault());
      if (hasCallersGraphs && alarm.fault() > abi::kGaveUp)
        failWith("a graph was launched after bad input", alarm.fault());
      throw;
    }
  });
  if (hasMoved)
    return;
  checkTimeOut(alarm.failure(), alarm.fault());
  failWith(describeStall(progress.pendingOp(), patience), alarm.fault());
}

void Monitor::wait() {
  await();
  stopOnBadInput([&] { readWords(); });
}

void Monitor::awaitTrial(Milliseconds patience) {
  bool hasEnded = progress.wait(patience, /*marksLeft=*/0);
  // The bootstrap may need multiprocessors that the kernels hold.
  if (!hasEnded && failureWord)
    alarm.setWord(failureWord, abi::kGaveUp);
  if (!hasEnded || alarm.failure() != 0)
    fail("it has timed out after ", patience.count(), " ms");
}

void Monitor::forgetTrial() {
  if (failureWord)
    alarm.setWord(failureWord, abi::kGaveUp);
  if (!drain())
    fail("a kernel that was being checked does not end. The next start will "
         "not use it");
  alarm.clearFailure();
}

void Monitor::readWords() const {
  // The host's copy need not be the greatest.
  uint64_t fault =
      alarm.fault() == 0 ? 0 : gpu.download<uint64_t>(alarm.faultState());
  uint64_t failure = alarm.failure();
  // A peer may have set it after this rank's last wait.
  if (failure == 0 && failureWord)
    failure = gpu.download<uint64_t>(failureWord);
  checkTimeOut(failure, fault);
  setup.directory.checkFault(fault);
  if (failure != 0 || fault != 0)
    fail("another rank has failed");
}

void Monitor::checkTimeOut(uint64_t failure, uint64_t fault) const {
  if (failure <= abi::kGaveUp)
    return;
  std::string op =
      setup.directory.describeOp((failure >> abi::kFailedOpShift) - 1);
  auto missing = static_cast<uint32_t>(failure);
  failWith(missing == abi::kOutOfStep
               ? concat("the ranks are out of step: ", op,
                        " has met a rank with another op or batch")
               : concat(op, " timed out after ", setup.timeout().count(),
                        " ms, waiting for rank ", missing),
           fault);
}

void Monitor::failWith(const std::string &timeOut, uint64_t fault) const {
  // An op that gives up leaves junk for the next. And a rank that has met bad
  // input makes no more calls.
  try {
    setup.directory.checkFault(fault);
  } catch (const Error &found) {
    fail(timeOut,
         ". This may be its cause, or only its effect: ", found.what());
  }
  fail(timeOut);
}

void Monitor::checkHalted() const {
  std::scoped_lock lock(haltedMutex);
  if (halted)
    fail(*halted);
}

void Monitor::checkHealth() {
  if (remoteCalls)
    remoteCalls->check();
  // A kernel may have given up, and left the stream to a collective.
  if (progress.pendingOp())
    checkTimeOut(alarm.failure(), alarm.fault());
  try {
    communicators.checkHealth();
  } catch (const Error &error) {
    checkInStep();
    const Op *op = progress.pendingOp();
    fail(op ? concat(
                  op->describe(), " with ",
                  Membership(op->groups, setup.bootstrap.rank).describeOthers(),
                  ": ")
            : "",
         error.what(), callLog.describeLaggard());
  }
}

std::string Monitor::describeStall(const Op *op, Milliseconds waited) const {
  if (!op)
    return concat("timed out after ", waited.count(),
                  " ms without progress on the GPU", callLog.describeLaggard(),
                  platform.simulator ? "\n" + platform.describeWaits() : "");
  return concat(op->describe(), " timed out after ", waited.count(),
                " ms in NCCL, waiting for ",
                Membership(op->groups, setup.bootstrap.rank).describeOthers(),
                callLog.describeLaggard());
}

void Monitor::halt(const std::string &reason) noexcept {
  {
    std::scoped_lock lock(haltedMutex);
    if (halted)
      return;
    halted = reason;
  }
  gpu.hasFailed = true;
  if (communicators.size() == 0)
    return;
  // An aborted collective leaves junk, and lets the stream go on.
  alarm.stopUpdates();
  communicators.abort();
}

void Monitor::stopWatching() { watchdog = {}; }

void Monitor::inspect() {
  checkTimeOut(alarm.failure(), alarm.fault());
  checkHealth();
  const Op *op = progress.findStuckOp(getPatience());
  if ((pulse.isStuck(getPatience()) || op) &&
      (!platform.stuckFor || platform.stuckFor() > getPatience()))
    failWith(op ? describeStall(op, getPatience())
                : concat("a call in a CUDA graph timed out after ",
                         getPatience().count(), " ms, waiting for other ranks"),
             alarm.fault());
  // The next launch of such a graph traps, and CUDA will not say why.
  if (!hasCallersGraphs || alarm.fault() == 0 ||
      std::exchange(hasExplainedFault, true))
    return;
  try {
    setup.directory.checkFault(alarm.fault());
  } catch (const Error &error) {
    std::fprintf(stderr, "commfuse: error: %s\n", error.what());
  }
}

void Monitor::watch(const std::stop_token &stop) {
  gpu.enter();
  // Or a query would spoil a capture on another thread.
  cu::CaptureMode mode = cu::CaptureMode::Relaxed;
  gpu.driver.threadExchangeStreamCaptureMode(&mode);
  std::mutex unused;
  std::unique_lock asleep(unused);
  std::condition_variable_any stopped;
  while (!stop.stop_requested()) {
    stopped.wait_for(asleep, stop, kWatchInterval, [] { return false; });
    std::unique_lock lock(looking, std::try_to_lock);
    try {
      if (lock && !gpu.hasFailed && !isProcessEnding())
        inspect();
    } catch (const std::exception &error) {
      if (alarm.traps()) {
        std::fprintf(stderr, "commfuse: error: %s\n", error.what());
        alarm.trap();
      }
      halt(error.what());
    }
  }
  gpu.leave();
}

} // namespace commfuse::runtime::cuda
