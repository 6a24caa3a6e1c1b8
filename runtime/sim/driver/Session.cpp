//===- Session.cpp - The machine, its handles and its errors --------------===//

#include "sim/driver/Session.h"

namespace commfuse::runtime::sim {

std::mutex Session::mutex;
Session *Session::current = nullptr;

static thread_local std::map<cu::Result, std::string> lastMessages;

Session::Session(const Options &options) : machine(options) {
  grow(options.gpus);
}

void Session::grow(int gpus) {
  for (int gpu = machine.gpus.size(); gpu < gpus; ++gpu) {
    machine.gpus.push_back(
        {gpu, std::vector<Resources>(machine.world.options.multiprocessors)});
    primaryContexts.push_back(contexts.add(gpu));
    defaultStreams.push_back(&machine.createStream(gpu));
  }
}

std::vector<int> &Session::contextStack() {
  static thread_local std::vector<int> stack;
  return stack;
}

int Session::currentGpu() const {
  if (contextStack().empty() ||
      contextStack().back() >= std::ssize(machine.gpus))
    refuse(cu::Result::InvalidContext, "no context is current on this thread");
  return contextStack().back();
}

void Session::checkDevice(int device) const {
  if (device < 0 || device >= std::ssize(machine.gpus))
    refuse(cu::Result::InvalidDevice, "there is no simulated GPU ", device);
}

Region &Session::allocate(uint64_t bytes) {
  if (!bytes)
    refuse(cu::Result::InvalidValue, "cannot allocate 0 bytes");
  Region *region = machine.world.memory.allocate(currentGpu(), bytes);
  if (!region)
    refuse(cu::Result::OutOfMemory, "the simulated GPU has no room for ", bytes,
           " bytes");
  return *region;
}

Stream &Session::streamOf(cu::Stream handle) {
  return handle ? *streams[handle] : *defaultStreams[currentGpu()];
}

void Session::requireHealth() const {
  if (!failure.empty())
    refuse(cu::Result::LaunchFailed, failure);
}

void Session::enqueue(cu::Stream handle, std::shared_ptr<Operation> operation) {
  requireHealth();
  machine.enqueue(streamOf(handle), std::move(operation));
}

void Session::advance() {
  requireHealth();
  try {
    machine.advance();
  } catch (const std::exception &error) {
    failMachine(error.what());
  }
}

void Session::failMachine(std::string report) {
  failure = std::move(report);
  refuse(cu::Result::LaunchFailed, failure);
}

static cu::Result remember(Refusal refusal) {
  lastMessages[refusal.result] = std::move(refusal.message);
  return refusal.result;
}

cu::Result callSession(const std::function<void(Session &)> &body) {
  std::lock_guard lock(Session::mutex);
  try {
    if (!Session::current)
      refuse(cu::Result::NoDevice, "the simulator is not running");
    body(*Session::current);
    return cu::Result::Success;
  } catch (Refusal &refusal) {
    return remember(std::move(refusal));
  } catch (const std::bad_alloc &) {
    return remember(
        {cu::Result::OutOfMemory, "the simulator is out of host memory"});
  } catch (const Error &error) {
    return remember({cu::Result::InvalidValue, error.what()});
  }
}

const char *explainResult(cu::Result result) {
  std::lock_guard lock(Session::mutex);
  std::string &message = lastMessages[result];
  if (result == cu::Result::LaunchFailed && Session::current &&
      !Session::current->failure.empty())
    message = Session::current->failure;
  if (message.empty())
    message = result == cu::Result::Success ? "no error"
                                            : concat("error ", int(result));
  return message.c_str();
}

} // namespace commfuse::runtime::sim
