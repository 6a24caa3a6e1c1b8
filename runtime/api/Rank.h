//===- Rank.h - One rank of a running program -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_API_RANK_H
#define COMMFUSE_RUNTIME_API_RANK_H

#include "api/Checks.h"
#include "api/Connection.h"
#include "api/Trace.h"

namespace commfuse::runtime {

/// The checks and the state that all devices have in common.
class Rank {
public:
  /// Collective.
  Rank(std::shared_ptr<const Program> program,
       const CommfuseRankOptions &options);

  void call(std::string_view function,
            std::span<const CommfuseTensor> arguments,
            std::span<const CommfuseTensor> results);
  /// Returns the number to replay it by.
  int capture(std::string_view function,
              std::span<const CommfuseTensor> arguments,
              std::span<const CommfuseTensor> results);
  void replay(int number);
  void wait();
  void *stream() const { return device->stream(); }
  void setStream(void *stream);
  /// Collective, unless the rank has failed.
  void disconnect();

  Address allocate(size_t bytes);
  void free(Address address);
  void copyToDevice(Address to, const void *from, size_t bytes);
  void copyToHost(void *to, Address from, size_t bytes);

  const std::string &report();
  void startTrace();
  const std::string &finishTrace();

private:
  struct Call {
    size_t function;
    int64_t batch;
    std::vector<void *> buffers;

    bool operator==(const Call &) const = default;
  };

  /// Counts async ops, and the other ops that run while one is under way.
  struct Overlap {
    void add(const Op &op);

    uint64_t starts = 0, waits = 0, opsBetween = 0;
  };

  /// Counts what all-to-alls have exchanged.
  struct Exchanges {
    void add(const Op &op);

    uint64_t counts = 0, payloads = 0, votes = 0;
  };

  void allocateArenas();
  /// Checks a call and makes it `current`.
  void bind(std::string_view function,
            std::span<const CommfuseTensor> arguments,
            std::span<const CommfuseTensor> results);
  void runCurrent();
  static int32_t runOp(void *rank, int32_t op, const uint64_t *operands);

  /// Runs `work` on the device. If it throws, the rank has failed for good.
  template <typename Work>
  void runOrFail(Work work);
  /// Runs `work`, and adds it to the trace if there is one.
  template <typename Work>
  void runTraced(Trace::Subject subject, Work work);
  Trace::Subject describeCurrent() const;

  std::shared_ptr<const Program> program;
  CommfuseRankOptions options;
  Connection connection;
  Bootstrap bootstrap;
  std::optional<Hosts> hosts;
  std::unique_ptr<Device> device;

  Address scratch = 0, constants = 0;
  /// `next` becomes `current` once it has passed its checks.
  Call current{}, next{};
  std::vector<TensorRange> ranges;
  Overlap overlap;
  Exchanges exchanges;
  std::vector<std::pair<Trace::Subject, std::function<void()>>> captured;
  /// Exceptions cannot pass through generated code, so they wait here.
  std::exception_ptr opError;
  std::optional<std::string> failure;
  bool hadBadInput = false;
  std::optional<Trace> trace;
  std::string latestReport, latestTrace;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_API_RANK_H
