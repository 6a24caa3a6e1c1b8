//===- Simulator.cpp - GPUs that interpret PTX ----------------------------===//

#include "sim/Simulator.h"

#include "sim/driver/Entries.h"
#include "sim/driver/Session.h"

#include <set>
#include <utility>

namespace commfuse::runtime::sim {

constexpr int kMaxGpus = 255, kMaxMultiprocessors = 1024;

static void releaseLease(unsigned *leases) {
  // Destroyed outside the lock: what host tasks hold may call the driver.
  std::unique_ptr<Session> last;
  std::lock_guard lock(Session::mutex);
  if (--*leases == 0)
    last.reset(std::exchange(Session::current, nullptr));
}

Lease acquire(const Options &options) {
  if (options.gpus < 1 || options.gpus > kMaxGpus)
    fail("the simulator has 1 to ", kMaxGpus, " GPUs, not ", options.gpus);
  if (options.multiprocessors < 1 ||
      options.multiprocessors > kMaxMultiprocessors)
    fail("a simulated GPU has 1 to ", kMaxMultiprocessors,
         " multiprocessors, not ", options.multiprocessors);

  static unsigned leases = 0;
  std::lock_guard lock(Session::mutex);
  if (!Session::current)
    Session::current = new Session(options);
  Options running = Session::current->machine.world.options;
  running.gpus = options.gpus;
  if (running != options)
    fail("the simulator is already running with other options");
  Session::current->grow(options.gpus);
  ++leases;
  return Lease(&leases, releaseLease);
}

const cu::Driver &getDriver() {
  static const cu::Driver table = [] {
    cu::Driver driver{};
    addDeviceEntries(driver);
    addKernelEntries(driver);
    addMemoryEntries(driver);
    addStreamEntries(driver);
    addTensorMapEntries(driver);
    return driver;
  }();
  return table;
}

int currentGpu() {
  int gpu = -1;
  callSession([&](Session &session) { gpu = session.currentGpu(); });
  return gpu;
}

cu::Result mapAt(cu::DevicePtr address, cu::DevicePtr allocation) {
  return callSession([&](Session &session) {
    if (address < kPlacedAddresses ||
        !session.machine.world.memory.mapAgain(address, allocation))
      refuse(cu::Result::InvalidValue, "cannot place ", hex(allocation), " at ",
             hex(address));
  });
}

cu::Result createMulticast(cu::DevicePtr *address,
                           std::span<const cu::DevicePtr> members,
                           size_t bytes) {
  return callSession([&](Session &session) {
    GlobalMemory &memory = session.machine.world.memory;
    if (members.empty() || !bytes)
      refuse(cu::Result::InvalidValue, "a multicast range cannot be empty");
    std::set<int> gpus;
    for (cu::DevicePtr member : members) {
      Region *region = memory.find(member, bytes).region;
      if (!region)
        refuse(cu::Result::InvalidValue, "cannot bind ", bytes,
               " bytes for multicast: ", memory.explain(member));
      if (!gpus.insert(region->gpu).second)
        refuse(cu::Result::InvalidValue, "rank ", region->gpu,
               " is bound to a multicast range twice");
    }
    *address = memory.addMulticast({{members.begin(), members.end()}, bytes});
  });
}

std::string describeWaits() {
  std::string waits;
  callSession(
      [&](Session &session) { waits = session.machine.describeWaits(); });
  return waits;
}

std::chrono::nanoseconds stuckFor() {
  std::chrono::nanoseconds time{};
  callSession([&](Session &session) { time = session.machine.stuckFor(); });
  return time;
}

void dropWork() {
  callSession([](Session &session) {
    session.machine.dropWork();
    session.failure.clear();
  });
}

std::string countersAsJson() {
  std::string json = "[]";
  callSession(
      [&](Session &session) { json = toJson(session.machine.world.counters); });
  return json;
}

static std::shared_ptr<TaskProgress>
progressOf(Session &session, const std::shared_ptr<HostTask> &task) {
  // A task that only its progress holds can get no more parts.
  std::erase_if(session.tasks, [](const auto &entry) {
    return entry.second->finished && entry.second->task.use_count() == 1;
  });
  auto &progress = session.tasks[task.get()];
  if (!progress)
    progress = std::make_shared<TaskProgress>(TaskProgress{task});
  return progress;
}

cu::Result enqueueTaskPart(cu::Stream stream, std::shared_ptr<HostTask> task) {
  return callSession([&](Session &session) {
    auto progress = progressOf(session, task);
    if (progress->enqueued == task->parts)
      refuse(cu::Result::InvalidValue, "all ", task->parts, " parts of ",
             task->name, " are already enqueued");
    session.enqueue(stream, std::make_shared<TaskOperation>(progress));
    ++progress->enqueued;
  });
}

void cancelTask(const std::shared_ptr<HostTask> &task) {
  callSession(
      [&](Session &session) { progressOf(session, task)->finished = true; });
}

} // namespace commfuse::runtime::sim
