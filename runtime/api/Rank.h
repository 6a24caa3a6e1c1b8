//===- Rank.h - One rank of a running program -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_API_RANK_H
#define COMMFUSE_RUNTIME_API_RANK_H

#include "api/Checks.h"
#include "api/Context.h"
#include "api/Trace.h"

namespace commfuse::runtime {

/// One program in a context, with the checks that all devices have in common.
class Rank {
public:
  /// Collective.
  Rank(std::shared_ptr<const Program> program,
       std::shared_ptr<Context> context);
  Rank(const Rank &) = delete;
  ~Rank();

  void call(std::string_view function,
            std::span<const CommfuseTensor> arguments,
            std::span<const CommfuseTensor> results);
  /// Returns the number to replay it by.
  int capture(std::string_view function,
              std::span<const CommfuseTensor> arguments,
              std::span<const CommfuseTensor> results);
  void replay(int number);
  void wait();
  void *stream() const {
    device.noteCallersWaits();
    return device.stream();
  }
  void setStream(void *stream);
  void setGemmOptions(GemmOptions given);
  bool isInherited() const { return context->isInherited(); }
  /// Waits for its calls, unless it has failed.
  void close();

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

  Executable &getExecutable() const;
  /// Checks a call and makes it `current`.
  void bind(std::string_view function,
            std::span<const CommfuseTensor> arguments,
            std::span<const CommfuseTensor> results);
  void runCurrent();
  void execute(const OpCall &call);
  void join(const Op &op);
  static int32_t runOp(void *rank, int32_t op, const uint64_t *operands);

  /// As Context::runOrFail does.
  template <typename Work>
  void runOrFail(Work work);
  /// Runs `work`, and adds it to the trace if there is one.
  template <typename Work>
  void runTraced(Trace::Subject subject, Work work);
  Trace::Subject describeCurrent() const;
  CallId identifyCurrent() const;

  std::shared_ptr<const Program> program;
  std::shared_ptr<Context> context;
  Address constants = 0;
  std::shared_ptr<Context::Entry> entry;
  Device &device;

  /// `next` becomes `current` once it has passed its checks.
  Call current{}, next{};
  /// Those of `current`, and then the arenas.
  std::vector<void *> buffers;
  std::vector<TensorRange> ranges;
  Overlap overlap;
  Exchanges exchanges;
  std::vector<std::pair<Trace::Subject, std::function<void()>>> captured;
  /// Exceptions cannot pass through generated code, so they wait here.
  std::exception_ptr opError;
  std::optional<Trace> trace;
  std::string latestReport, latestTrace;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_API_RANK_H
