//===- CallLog.cpp - Whether ranks make the same calls --------------------===//

#include "core/CallLog.h"

#include "core/SharedMemory.h"

namespace commfuse::runtime {

CallLog::CallLog(const RankSetup &setup)
    : manifest(setup.program.manifest), neighbours(setup.hosts.neighbours()),
      memory(mapSharedMemory(setup.bootstrap, setup.hosts,
                             neighbours.size() * sizeof(Record))),
      records(reinterpret_cast<Record *>(memory.data()), neighbours.size()),
      own(records[std::ranges::find(neighbours, setup.bootstrap.rank) -
                  neighbours.begin()]),
      compared(neighbours.size()) {}

void CallLog::add(size_t function, int64_t batch) {
  own.calls[own.count % kKeptCalls] = function << 32 | batch;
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
      uint64_t mine = own.calls[number % kKeptCalls],
               theirs = other.calls[number % kKeptCalls];
      if (mine != theirs &&
          std::max(count, other.count.load()) < number + kKeptCalls)
        fail("the ranks are out of step: call ", number, " is of ",
             describe(mine), " on this rank, and of ", describe(theirs),
             " on rank ", neighbours[peer]);
    }
  }
}

std::string CallLog::describe(uint64_t call) const {
  const FunctionSpec &function = manifest.functions.at(call >> 32);
  if (function.maxBatch == 1)
    return function.name;
  return concat(function.name, " with a batch of ",
                static_cast<uint32_t>(call));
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
                    ? ", of " + describe(own.calls[number % kKeptCalls])
                    : "");
}

} // namespace commfuse::runtime
