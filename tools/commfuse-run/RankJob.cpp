//===- RankJob.cpp - What one rank does in a run --------------------------===//

#include "RankJob.h"

#include "Ranks.h"
#include "Stopwatch.h"

#include "core/Backoff.h"

#include <deque>

namespace commfuse::run {
namespace {

/// Long enough for the other ranks to get as far ahead as they can.
constexpr Milliseconds kDelay(5);

class RankJob {
public:
  RankJob(const Job &job, const CommfuseRankOptions &own, Participant &member)
      : job(job), options(job.options), index(own.rank), member(member) {
    check(commfuseCreateRank(job.entry.program.get(), &own, &rank));
  }

  void run() {
    // All data is in place first, so that nothing comes between the calls.
    for (int call = 0; call < options.calls; ++call)
      prepareCall(call);
    if (job.outcome.trace)
      check(commfuseStartTrace(rank));
    member.barrier();
    makeCalls();
    member.barrier();
    if (options.skipRank == index)
      fail("its last call was skipped, and no other rank waited for it");
    if (job.outcome.trace)
      job.outcome.trace->collect(rank, index, member);
    fetchResults();
    // The report comes first, so that its counters leave the timed calls out.
    if (index == 0)
      saveReport();
    if (options.bench)
      bench();
    check(commfuseDestroyRank(rank));
  }

private:
  struct Call {
    std::vector<CommfuseTensor> arguments, results;
    int32_t capture;
  };

  bool isSimulated() const { return options.rank.device == COMMFUSE_SIM; }

  CommfuseTensor allocate(const VaryingType &varying, int call) {
    const TensorType &type =
        types.emplace_back(varying.at(job.inputs.batchOf(call)));
    void *data;
    check(commfuseAllocate(rank, type.bytes(), &data));
    return type.at(data);
  }

  void prepareCall(int number) {
    Call &call = calls.emplace_back();
    std::vector<std::byte> space;
    for (const VaryingType &type : job.entry.arguments) {
      auto bytes = job.inputs.get(number, index, call.arguments.size(), space);
      void *data = call.arguments.emplace_back(allocate(type, number)).data;
      check(commfuseCopyToDevice(rank, data, bytes.data(), bytes.size()));
    }
    for (const VaryingType &type : job.entry.results)
      call.results.push_back(allocate(type, number));
    if (options.graph)
      check(commfuseCapture(rank, job.entry.name.c_str(), call.arguments.data(),
                            call.arguments.size(), call.results.data(),
                            call.results.size(), &call.capture));
  }

  void enqueue(const Call &call) {
    if (options.graph)
      return check(commfuseReplay(rank, call.capture));
    check(commfuseCall(rank, job.entry.name.c_str(), call.arguments.data(),
                       call.arguments.size(), call.results.data(),
                       call.results.size()));
  }

  /// The simulator works only while a rank waits. So the others enqueue all of
  /// their calls first, and each wait of the delayed rank lets them run on
  /// until they need it.
  void makeCalls() {
    // Only a second round shows whether a graph can be used again.
    size_t count =
        calls.size() * (1 + options.graph) - (options.skipRank == index);
    bool isDelayed = options.delayRank == index;
    if (!isDelayed)
      for (size_t call = 0; call < count; ++call)
        enqueue(calls[call % calls.size()]);
    if (takesTurns(options.rank))
      member.barrier();
    if (isDelayed) {
      for (size_t call = 0; call < count; ++call) {
        check(commfuseWait(rank));
        if (!takesTurns(options.rank))
          std::this_thread::sleep_for(kDelay);
        enqueue(calls[call % calls.size()]);
      }
    }
    if (takesTurns(options.rank))
      member.barrier();
    check(commfuseWait(rank));
  }

  void fetchResults() {
    for (size_t call = 0; call < calls.size(); ++call) {
      for (size_t result = 0; result < job.entry.results.size(); ++result) {
        std::span<std::byte> to = job.outcome.result(call, index, result);
        check(commfuseCopyToHost(rank, to.data(),
                                 calls[call].results[result].data, to.size()));
      }
    }
  }

  void saveReport() {
    const char *report = commfuseGetReport(rank);
    if (!report)
      fail(commfuseGetLastError());
    Outcome::Notes &notes = job.outcome.notes();
    std::string_view(report).copy(notes.report, sizeof(notes.report) - 1);
  }

  void bench() {
    constexpr int kBursts = 15;
    Stopwatch watch(member, rank, isSimulated(),
                    [&] { enqueue(calls.front()); });
    for (int burst = 0; burst < (isSimulated() ? 1 : kBursts); ++burst)
      watch.addBurst();
    double median = watch.medianMicroseconds();
    if (index == 0) {
      job.outcome.notes().medianMicroseconds = median;
      job.outcome.notes().timedCalls = watch.timedCalls();
    }
  }

  const Job &job;
  const Options &options;
  int index;
  Participant &member;
  /// Not destroyed after a failure, since that would wait for the other ranks.
  CommfuseRank *rank = nullptr;
  std::vector<Call> calls;
  /// What the calls' tensors point into.
  std::deque<TensorType> types;
};

} // namespace

void runRank(const Job &job, const CommfuseRankOptions &own,
             Participant &member) {
  RankJob rankJob(job, own, member);
  try {
    rankJob.run();
  } catch (const Error &error) {
    fail("rank ", own.rank, ": ", error.what());
  }
}

} // namespace commfuse::run
