//===- CallLog.cpp - Whether ranks make the same calls --------------------===//

#include "core/CallLog.h"

#include "core/SharedMemory.h"

namespace commfuse::runtime {

CallLog::CallLog(const ContextSetup &setup)
    : directory(setup.directory), neighbours(setup.hosts.neighbours()),
      memory(mapSharedMemory(setup.bootstrap, setup.hosts,
                             neighbours.size() * sizeof(Record))),
      records(reinterpret_cast<Record *>(memory.data()), neighbours.size()),
      own(records[std::ranges::find(neighbours, setup.bootstrap.rank) -
                  neighbours.begin()]),
      compared(neighbours.size()) {}

void CallLog::add(CallId call) {
  own.calls[own.count % kKeptCalls] = call;
  // In sequential consistency, so that of two ranks one sees the other.
  ++own.count;
  check();
}

void CallLog::check() {
  uint64_t count = own.count;
  for (size_t peer = 0; peer < records.size(); ++peer) {
    const Record &other = records[peer];
    uint64_t &number = compared[peer];
    for (; number < count && number < other.count; ++number) {
      CallId mine = own.calls[number % kKeptCalls],
             theirs = other.calls[number % kKeptCalls];
      if (mine != theirs &&
          std::max(count, other.count.load()) < number + kKeptCalls) {
        own.differsFrom = neighbours[peer] + 1;
        fail("the ranks are out of step: call ", number, " is of ",
             directory.describeCall(mine), " on this rank, and of ",
             directory.describeCall(theirs), " on rank ", neighbours[peer]);
      }
    }
    if (other.hasStopped && other.count < count)
      throw BadInput(other.reason);
  }
}

void CallLog::checkNeighboursAgree() const {
  for (size_t peer = 0; peer < records.size(); ++peer)
    if (int other = records[peer].differsFrom)
      fail("the ranks are out of step: ranks ", neighbours[peer], " and ",
           other - 1, " have made different calls");
}

void CallLog::stop(const BadInput &reason) {
  if (own.hasStopped)
    return;
  std::string_view(reason.what()).copy(own.reason, sizeof(own.reason) - 1);
  own.hasStopped = true;
}

std::string CallLog::describeLaggard() const {
  auto last = std::ranges::min_element(
      records, {}, [](const Record &record) { return record.count.load(); });
  uint64_t number = last->count;
  if (number >= own.count)
    return "";
  return concat("; rank ", neighbours[last - records.begin()],
                " has not made call ", number,
                own.count - number <= kKeptCalls
                    ? ", of " +
                          directory.describeCall(own.calls[number % kKeptCalls])
                    : "");
}

} // namespace commfuse::runtime
