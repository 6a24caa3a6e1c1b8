//===- TinyRanks.h - Runs TinyProgram.c on threads --------------*- C++ -*-===//

#ifndef COMMFUSE_TEST_RUNTIME_TINYRANKS_H
#define COMMFUSE_TEST_RUNTIME_TINYRANKS_H

#include "commfuse-rt/Runtime.h"

#include <array>
#include <barrier>
#include <functional>
#include <string>
#include <vector>

namespace commfuse::runtime {

constexpr int kTinyRanks = 4;

/// Empty if `status` is success.
std::string errorOf(CommfuseStatus status);

/// One rank, driven through the C interface.
class TinyRank {
public:
  /// Calls `body` for every rank, each on a thread of its own.
  static void forEach(CommfuseDevice device,
                      const std::function<void(TinyRank &)> &body);

  ~TinyRank();

  /// These return the error, or nothing. `create` also fills the tensors.
  std::string create();
  /// The same in a context, which it makes on first use.
  std::string createInContext();
  std::string call();
  std::string destroy();

  /// Reshapes the tensors. The batch is 1 at first.
  void setBatch(int64_t batch);
  /// Calls, and checks the result.
  void expectRightResult();
  void expectRightValues();
  void barrier() { meeting.barrier.arrive_and_wait(); }

  const int index;
  /// The name of one build of the program.
  std::string build;
  CommfuseRankOptions options{.structSize = sizeof(CommfuseRankOptions)};
  CommfuseRank *handle = nullptr;
  CommfuseContext *context = nullptr;
  std::vector<CommfuseTensor> arguments, results;

private:
  struct Meeting {
    std::barrier<> barrier{kTinyRanks};
    std::array<const void *, kTinyRanks> offers;
  };

  TinyRank(Meeting &meeting, CommfuseDevice device, int index);
  CommfuseTensor upload(const int64_t (&shape)[2], std::vector<float> values);
  static int32_t allGather(void *self, const void *own, void *all,
                           size_t bytes);

  Meeting &meeting;
  int64_t shardShape[2] = {1, 2}, weightShape[2] = {2, 1},
          resultShape[2] = {4, 1};
};

} // namespace commfuse::runtime

#endif // COMMFUSE_TEST_RUNTIME_TINYRANKS_H
