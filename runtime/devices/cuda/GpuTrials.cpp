//===- GpuTrials.cpp - Tuning on a GPU ------------------------------------===//

#include "devices/cuda/GpuTrials.h"

#include "core/Interruption.h"
#include "devices/cuda/EventClock.h"
#include "devices/cuda/GpuSteps.h"

namespace commfuse::runtime::cuda {
namespace {

class GpuTrials final : public TrialRunner {
public:
  GpuTrials(GpuContext &context, const RankSetup &setup)
      : context(context), platform(context.platform), monitor(context.monitor),
        setup(setup) {}

  bool canRun(const Op &op, const schema::Alternative &alternative) override {
    return !context.workspace.findObstacle(op, alternative);
  }

  std::string describeMachine(const Op &op) override {
    const GpuDescription &gpu = context.gpu.description;
    auto identify = [](auto *function) {
      return ", " + identifyLibrary(reinterpret_cast<const void *>(function));
    };
    std::string text = concat(gpu.name, " with ", gpu.multiprocessors,
                              " multiprocessors, like ", gpu.nearestTarget,
                              setup.options.shareGpu ? ", shared" : "",
                              identify(platform.driver.init));
    const schema::Schedule &schedule = *op.schedule;
    if (findStep<schema::Gemm>(
            schedule.alternatives[schedule.trial->reference]))
      text += identify(platform.loadBlasLt().matmul);
    if (!op.communicates() || !platform.loadNccl)
      return text;
    text += identify(platform.loadNccl().getVersion);
    for (const char *name :
         {"NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_P2P_DISABLE"})
      if (const char *value = std::getenv(name))
        text += concat(", ", name, "=", value);
    return text;
  }

  bool measuresTime() const override {
    return !platform.simulator && !setup.options.shareGpu;
  }

  void beginTrials(const Verdicts &given) override {
    verdicts = given;
    lease = context.workspace.reserve(setup.program.manifest, verdicts);
    excuse.emplace(monitor);
    loadCandidates();
  }

  Address getScratch() const override { return context.workspace.scratch(); }

  double run(const schema::Alternative &spec, const OpCall &call, int calls,
             Milliseconds patience) override {
    try {
      return enqueueAndWait(spec, call, calls, patience);
    } catch (const Error &error) {
      // NCCL cannot go on after a failure.
      if (usesLibrary(call.op, spec) || Interruption::isRequested())
        throw;
      throw TrialFailure(error.what());
    }
  }

  void recover() override {
    if (platform.dropWork && setup.bootstrap.rank == 0)
      platform.dropWork();
    setup.bootstrap.barrier();
    // A call that has failed halfway has not joined its queues.
    Owned<cu::Event> event = context.gpu.createEvent();
    for (cu::Stream stream : {context.gpu.transfer(), steps->getSideStream()})
      if (stream)
        context.gpu.order(stream, context.gpu.stream(), event.get());
    monitor.forgetTrial();
    setup.bootstrap.barrier();
    context.workspace.renew();
    // A module's counters are zero only between whole kernels.
    loadCandidates();
  }

private:
  double enqueueAndWait(const schema::Alternative &spec, const OpCall &call,
                        int calls, Milliseconds patience) {
    const Op &op = call.op;
    uint64_t member = op.communicates()
                          ? Membership(op.groups, setup.bootstrap.rank).index
                          : 0;
    std::unique_ptr<StreamClock> clock;
    auto wait = [&] {
      // NCCL connects on first use, and nothing but an abort ends its wait.
      if (usesLibrary(op, spec))
        return monitor.awaitSetUp();
      monitor.awaitTrial(patience);
    };
    auto enqueue = [&] {
      if (auto refusal = refusals.find(&spec); refusal != refusals.end())
        fail(refusal->second);
      if (measuresTime())
        clock = createEventClock(context.gpu, steps->getSideStream(), wait);
      // One more call lines the ranks up.
      if (calls > 1)
        steps->run(prepared.at(&spec), call, member);
      if (clock)
        clock->stampStart(Track::Stream);
      for (int i = 0; i < calls; ++i)
        steps->run(prepared.at(&spec), call, member);
    };
    std::exception_ptr error;
    try {
      enqueue();
    } catch (const Error &) {
      error = std::current_exception();
    }
    // Simulated ranks may take turns.
    if (platform.simulator)
      setup.bootstrap.barrier();
    if (error)
      std::rethrow_exception(error);
    if (!clock)
      return wait(), 0;
    size_t end = clock->stampEnd(Track::Stream);
    std::vector<double> times = clock->read();
    return (times[end] - times[end - 1]) / calls;
  }

  void loadCandidates() {
    prepared.clear();
    refusals.clear();
    steps.emplace(context, setup);
    for (const Op &op : setup.program.manifest.ops) {
      if (!isOnTrial(op, verdicts))
        continue;
      const schema::Schedule &schedule = *op.schedule;
      load(op, schedule.alternatives[schedule.trial->reference]);
      for (auto [spec, maxBatch] : verdicts.at(&schedule).choices)
        load(op, *spec);
    }
    steps->warmUp();
    monitor.awaitSetUp();
    setup.bootstrap.barrier();
  }

  void load(const Op &op, const schema::Alternative &spec) {
    if (prepared.contains(&spec) || refusals.contains(&spec))
      return;
    // Multicast can fail as late as when the workspace is made.
    if (auto obstacle = context.workspace.findObstacle(op, spec);
        obstacle && obstacle->kind != Workspace::Obstacle::Library) {
      refusals[&spec] = obstacle->reason;
      return;
    }
    try {
      prepared.emplace(&spec, steps->prepare(op, spec));
    } catch (const Error &error) {
      refusals[&spec] = error.what();
    }
  }

  GpuContext &context;
  const Platform &platform;
  Monitor &monitor;
  RankSetup setup;
  Verdicts verdicts;
  Lease lease;
  std::optional<Monitor::Excuse> excuse;
  std::optional<GpuSteps> steps;
  std::map<const schema::Alternative *, GpuAlternative> prepared;
  /// Why the others cannot be loaded.
  std::map<const schema::Alternative *, std::string> refusals;
};

} // namespace

Tuning tuneOnGpu(GpuContext &context, const RankSetup &setup, Device &device) {
  GpuTrials trials(context, setup);
  try {
    return tune(setup, device, trials);
  } catch (const Error &error) {
    // Some ranks may be in a collective that others never join.
    context.monitor.halt(error.what());
    throw;
  }
}

} // namespace commfuse::runtime::cuda
