//===- Directory.h - Numbers for a context's ops and functions --*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_CORE_DIRECTORY_H
#define COMMFUSE_RUNTIME_CORE_DIRECTORY_H

#include "core/Program.h"

#include <mutex>

namespace commfuse::runtime {

struct alignas(uint64_t) CallId {
  /// In the directory.
  uint32_t function;
  uint32_t batch : 31;
  /// Whether it adds collectives for the sake of the caller's graph.
  uint32_t isInGraph : 1;

  bool operator==(const CallId &) const = default;
};

/// Each program gets a range of numbers, the same on all ranks, so that one
/// word tells another rank or the host which op or function is meant. Any
/// thread may ask.
class Directory {
public:
  /// Returns the number of the program's first op, and of its first function.
  int add(std::shared_ptr<const Program> program);
  void remove(int base);

  std::string describeOp(uint64_t id) const;
  std::string describeCall(CallId call) const;
  /// Like the function of Faults.h, for a word with an op's number.
  void checkFault(uint64_t word) const;

private:
  /// The program that has this number, if it is still here, and its base.
  std::pair<std::shared_ptr<const Program>, int> find(uint64_t id) const;

  mutable std::mutex mutex;
  std::map<uint64_t, std::shared_ptr<const Program>> programs;
  int next = 0;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_CORE_DIRECTORY_H
