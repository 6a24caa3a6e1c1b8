//===- GpuProgram.cpp - A program on a real or simulated GPU --------------===//

#include "devices/cuda/GpuProgram.h"

#include "devices/cuda/EventClock.h"
#include "devices/cuda/GpuSteps.h"
#include "devices/cuda/Tracing.h"

#include <cstdio>
#include <nlohmann/json.hpp>

namespace commfuse::runtime::cuda {
namespace {

class GpuProgram final : public Executable {
public:
  GpuProgram(GpuContext &context, const RankSetup &setup, Tuning given)
      : context(context), gpu(context.gpu), monitor(context.monitor),
        workspace(context.workspace), setup(setup),
        manifest(setup.program.manifest), tuning(std::move(given)),
        steps(context, setup),
        lease(workspace.reserve(manifest, tuning.verdicts)) {
    findFallbacks();
    for (const Op &op : manifest.ops)
      ops.push_back(prepare(op));
    try {
      steps.warmUp();
      monitor.admit(manifest);
      monitor.awaitSetUp();
    } catch (const Error &error) {
      monitor.halt(error.what());
      throw;
    }
  }

  Address beginCall() override {
    gpu.callIsCaptured = gpu.isCapturing();
    isInCallersGraph = gpu.callIsCaptured && !isCapturingItself;
    if (gpu.callIsCaptured)
      pins.insert(workspace.pin());
    if (isInCallersGraph)
      monitor.noteCallersGraph();
    // Nothing else stops the launch that follows bad input.
    if (isInCallersGraph && steps.getTableOps())
      monitor.alarm.trapIfSet(monitor.alarm.faultState());
    if (firstNcclOp)
      mark(nullptr);
    return workspace.scratch();
  }

  void runOp(const OpCall &call) override {
    PreparedOp &op = ops[call.op.index];
    TraceRange range(op.label);
    Alternative &alternative = selectByBatch(op.alternatives, call);
    op.usedNccl = alternative.communicator != nullptr;
    ++alternative.runs;
    pieces += alternative.pieces;
    auto enqueue = [&] {
      if (op.usedNccl && isInCallersGraph)
        monitor.graphCalls.compare(*alternative.communicator, call.op,
                                   setup.idOf(call.op));
      try {
        steps.run(alternative, call, op.member);
      } catch (const Error &) {
        monitor.checkInStep();
        throw;
      }
    };
    if (!call.op.isAsync) {
      enqueue();
      if (op.usedNccl)
        mark(&call.op);
      return;
    }
    cu::Stream stream =
        op.communicates ? gpu.transfer() : steps.getSideStream();
    gpu.order(gpu.stream(), stream, op.event->get());
    if (op.communicates && lastLookup)
      gpu.follow(stream, lastLookup);
    enqueueAndRecord(stream, op.event->get(), enqueue);
    if (!op.communicates)
      lastLookup = op.event->get();
  }

  void join(const Op &op) override {
    PreparedOp &prepared = ops[op.index];
    cu::Event event = prepared.event->get();
    if (prepared.usedNccl && op.exchange)
      enqueueAndRecord(gpu.transfer(), event,
                       [&] { steps.getTableOps()->finish(op); });
    gpu.follow(gpu.stream(), event);
    if (event == lastLookup)
      lastLookup = nullptr;
    if (prepared.usedNccl)
      mark(&op);
  }

  void endCall() override {
    if (isInCallersGraph && firstNcclOp)
      monitor.pulse.endCall();
    monitor.mark(nullptr);
  }

  std::function<void()> capture(const std::function<void()> &call) override {
    // A failure here is for good, so the flag need not be put back.
    isCapturingItself = true;
    cu::GraphExec graph = graphs.emplace_back(gpu.capture(call)).get();
    isCapturingItself = false;
    return [this, graph] {
      if (firstNcclOp)
        monitor.mark(nullptr);
      gpu.check(gpu.driver.graphLaunch(graph, gpu.stream()), "replay a call");
      monitor.mark(firstNcclOp);
    };
  }

  std::unique_ptr<StreamClock> createClock() override {
    return createEventClock(gpu, steps.getSideStream(),
                            [this] { monitor.wait(); });
  }

  void report(nlohmann::json &object) override {
    const Platform &platform = context.platform;
    object = {{"device", platform.simulator ? "sim" : "cuda"},
              {"gpu", gpu.description.name},
              {"virtual_ranks", setup.options.shareGpu != 0},
              {"collectives", platform.loadNccl ? "nccl" : "copies"},
              {"communicators", context.communicators.size()},
              {"workspace_bytes", workspace.bytes()}};
    for (const auto &[key, reason] : fallbacks)
      object[key] = reason;
    if (const TableOps *tableOps = steps.getTableOps())
      tableOps->report(object);
    for (const PreparedOp &op : ops) {
      for (const Alternative &alternative : op.alternatives) {
        if (alternative.runs == 0 || !op.communicates)
          continue;
        nlohmann::json &runs = object["alternatives"][alternative.spec->name];
        runs = alternative.runs + (runs.is_null() ? 0 : runs.get<uint64_t>());
      }
    }
    if (!tuning.report.is_null())
      object["tuning"] = tuning.report;
    if (pieces != 0)
      object["fused_pieces"] = pieces;
    if (setup.emulatesPeers())
      object["collectives"] = "emulated";
    if (!platform.simulator)
      return;
    object["sim_counters"] = nlohmann::json::parse(platform.countersAsJson());
    object["sim_history_bytes"] = platform.historyBytes();
  }

private:
  struct Alternative : GpuAlternative {
    /// The library's collectives, if it cuts its op into several.
    uint64_t pieces = 0;
    uint64_t runs = 0;
  };

  struct PreparedOp {
    std::string label;
    bool communicates = false;
    uint64_t member = 0;
    std::vector<Alternative> alternatives;
    /// If it is async: first that it may start, and then that it has ended.
    std::optional<Owned<cu::Event>> event;
    /// In its latest run. NCCL has no time-out, so such ops are marked, and the
    /// host can tell which is stuck.
    bool usedNccl = false;
  };

  void mark(const Op *op) {
    if (isInCallersGraph)
      return monitor.pulse.beat();
    monitor.mark(op);
  }

  void findFallbacks() {
    bool hasChannels = false;
    using Obstacle = Workspace::Obstacle;
    std::map<Obstacle::Kind, std::string> lacks;
    for (const Op &op : manifest.ops) {
      Workspace::Selection selection = workspace.select(op, tuning.verdicts);
      for (auto [alternative, maxBatch] : selection.choices)
        hasChannels |= alternative->channel.has_value();
      for (const auto &[kind, reason] : selection.obstacles)
        if (lacks[kind].empty())
          lacks[kind] = reason;
    }
    noteFallback("fallback",
                 hasChannels ? "NCCL carries some of the groups"
                             : "NCCL carries all communication",
                 lacks[Obstacle::Peers]);
    noteFallback("multicast_fallback", "all-reduces run without multicast",
                 lacks[Obstacle::Multicast]);
    noteFallback("cubin_fallback", "the driver has compiled the kernels",
                 steps.getKernels().whyCubinIsUnused());
    if (!context.platform.simulator)
      noteFallback("other_target", "a program's choices may not suit this GPU",
                   describeMismatch(gpu.description, manifest.target));
  }

  void noteFallback(const char *key, const char *consequence,
                    const std::string &reason) {
    if (reason.empty())
      return;
    fallbacks[key] = reason;
    if (setup.bootstrap.rank == 0 && context.warnings.insert(reason).second)
      std::fprintf(stderr, "commfuse: warning: %s (%s)\n", consequence,
                   reason.c_str());
  }

  PreparedOp prepare(const Op &op) {
    PreparedOp prepared{op.describe(), op.communicates()};
    if (op.communicates())
      prepared.member = Membership(op.groups, setup.bootstrap.rank).index;
    if (op.isAsync)
      prepared.event = gpu.createEvent();
    for (auto [spec, maxBatch] :
         workspace.select(op, tuning.verdicts).choices) {
      uint64_t collectives =
          std::ranges::count_if(spec->steps, [](const schema::Step &step) {
            return std::holds_alternative<schema::Collective>(step.primitive);
          });
      prepared.alternatives.push_back(
          {steps.prepare(op, *spec), collectives > 1 ? collectives : 0});
      prepared.alternatives.back().maxBatch = maxBatch;
      if (!firstNcclOp && prepared.alternatives.back().communicator)
        firstNcclOp = &op;
    }
    return prepared;
  }

  template <typename Enqueue>
  void enqueueAndRecord(cu::Stream stream, cu::Event event, Enqueue enqueue) {
    gpu.enqueueOn(stream, enqueue);
    gpu.check(gpu.driver.eventRecord(event, stream), "record an event");
  }

  GpuContext &context;
  Gpu &gpu;
  Monitor &monitor;
  Workspace &workspace;
  RankSetup setup;
  const Manifest &manifest;
  Tuning tuning;
  GpuSteps steps;
  Lease lease;
  /// The memory that graphs with this program's calls use.
  std::set<Lease> pins;
  /// By their keys in the report.
  std::map<std::string, std::string> fallbacks;
  /// Async exchanges follow the latest async lookup, until it is joined.
  cu::Event lastLookup = nullptr;
  std::vector<PreparedOp> ops;
  uint64_t pieces = 0;
  /// A graph has no marks within it, so its replay counts as this op.
  const Op *firstNcclOp = nullptr;
  bool isCapturingItself = false, isInCallersGraph = false;
  std::vector<Owned<cu::GraphExec>> graphs;
};

} // namespace

std::unique_ptr<Executable> loadProgram(GpuContext &context,
                                        const RankSetup &setup, Tuning tuning) {
  return std::make_unique<GpuProgram>(context, setup, std::move(tuning));
}

} // namespace commfuse::runtime::cuda
