//===- GpuProgram.cpp - A program on a real or simulated GPU --------------===//

#include "devices/cuda/GpuProgram.h"

#include "devices/cuda/EventClock.h"
#include "devices/cuda/StandIns.h"
#include "devices/cuda/TableOps.h"
#include "devices/cuda/Tracing.h"
#include "sim/race/HistoryMemory.h"

#include <cstdio>
#include <nlohmann/json.hpp>

namespace commfuse::runtime::cuda {
namespace {

class GpuProgram final : public Executable {
public:
  GpuProgram(GpuContext &context, const RankSetup &setup)
      : context(context), gpu(context.gpu), monitor(context.monitor),
        workspace(context.workspace), setup(setup),
        manifest(setup.program.manifest), kernelOps(gpu, setup),
        lease(workspace.reserve(manifest)), libraryOps(context) {
    findFallbacks();
    openStandIns();
    for (const Op &op : manifest.ops) {
      ops.push_back(addTraceRange(op, prepare(op)));
      if (!firstNcclOp && op.communicates() && usesNccl(op))
        firstNcclOp = &op;
    }
    libraryOps.warmUp();
    try {
      if (tableOps)
        tableOps->warmUp();
      for (auto [groups, op] : ncclOps)
        monitor.graphCalls.warmUp(*libraryOps.findCommunicator(*op), *op);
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
    if (isInCallersGraph && tableOps)
      monitor.alarm.trapIfSet(monitor.alarm.faultState());
    if (firstNcclOp)
      mark(nullptr);
    return workspace.scratch();
  }

  void runOp(const OpCall &call) override { ops[call.op.index](call); }

  void endCall() override {
    // The kernels of version 1 neither tell the host nor trap.
    if (manifest.abiVersion == 1) {
      monitor.alarm.copyWords(monitor.failureWord);
      if (monitor.alarm.traps() && monitor.failureWord)
        monitor.alarm.trapIfSet(monitor.failureWord);
    }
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
    return createEventClock(gpu, lookupStream.get(),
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
    if (tableOps)
      tableOps->report(object);
    if (uint64_t pieces = libraryOps.countPieces())
      object["fused_pieces"] = pieces;
    if (setup.emulatesPeers())
      object["collectives"] = "emulated";
    if (!platform.simulator)
      return;
    object["sim_counters"] = nlohmann::json::parse(platform.countersAsJson());
    object["sim_history_bytes"] = sim::historyBytes.load();
  }

private:
  void mark(const Op *op) {
    if (isInCallersGraph)
      return monitor.pulse.beat();
    monitor.mark(op);
  }

  void findFallbacks() {
    bool hasChannels = false;
    std::string withoutPeers, withoutMulticast;
    for (const Op &op : manifest.ops) {
      const PeerAccess::Reach *reach = workspace.findReach(op);
      if (!reach)
        continue;
      bool lacksPeers = !reach->withoutPeers.empty();
      bool lacksMulticast = !lacksPeers &&
                            op.algorithm == Algorithm::Multimem &&
                            !reach->withoutMulticast.empty();
      if (op.isRequired && (lacksPeers || lacksMulticast))
        fail(op.describe(), " was compiled to need ",
             lacksPeers ? "peer memory, but " + reach->withoutPeers
                        : "multicast, but " + reach->withoutMulticast);
      hasChannels |= !lacksPeers;
      if (withoutPeers.empty())
        withoutPeers = reach->withoutPeers;
      if (withoutMulticast.empty() && lacksMulticast)
        withoutMulticast = reach->withoutMulticast;
    }
    noteFallback("fallback",
                 hasChannels ? "NCCL carries some of the groups"
                             : "NCCL carries all communication",
                 withoutPeers);
    noteFallback("multicast_fallback", "all-reduces run without multicast",
                 withoutMulticast);
    noteFallback("cubin_fallback", "the driver has compiled the kernels",
                 kernelOps.getKernels().whyCubinIsUnused());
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

  void openStandIns() {
    std::vector<const Op *> served;
    for (const Op &op : manifest.ops)
      if (op.isFused() && !workspace.find(op) &&
          (op.hasEpilogue || setup.emulatesPeers()))
        served.push_back(&op);
    if (!served.empty() || setup.emulatesPeers())
      standIns.emplace(gpu, setup, monitor.alarm, served);
  }

  PreparedOp prepare(const Op &op) {
    if (op.kind == OpKind::Wait)
      return prepareWait(setup.program.manifest.ops[op.awaited]);
    if (op.isTableOp() && !tableOps)
      tableOps.emplace(gpu, kernelOps.getKernels(), setup, monitor.alarm);
    if (op.isTableOp() && !op.communicates())
      return prepareEmbeddings(op);
    if (!op.communicates()) {
      bool usesLibrary = op.kind == OpKind::Gemm && !op.kernel;
      return usesLibrary ? libraryOps.prepare(op) : kernelOps.prepareLocal(op);
    }
    PreparedOp run = prepareCommunication(op);
    if (usesNccl(op) && op.groupSize() > 1) {
      ncclOps.try_emplace(op.groups, &op);
      run = [this, run,
             communicator = libraryOps.findCommunicator(op)](OpCall call) {
        if (isInCallersGraph)
          monitor.graphCalls.compare(*communicator, call.op,
                                     setup.idOf(call.op));
        run(call);
      };
    }
    if (op.isAsync)
      return [this, run, event = eventOf(op)](OpCall call) {
        gpu.order(gpu.stream(), gpu.aside(), event);
        if (lastLookup)
          follow(gpu.aside(), lastLookup);
        enqueueAndRecord(gpu.aside(), event, [&] { run(call); });
      };
    if (!usesNccl(op))
      return run;
    return [this, run](OpCall call) {
      run(call);
      mark(&call.op);
    };
  }

  template <typename Enqueue>
  void enqueueAndRecord(cu::Stream stream, cu::Event event, Enqueue enqueue) {
    gpu.enqueueOn(stream, enqueue);
    gpu.check(gpu.driver.eventRecord(event, stream), "record an event");
  }

  void follow(cu::Stream stream, cu::Event event) {
    gpu.check(gpu.driver.streamWaitEvent(stream, event, 0),
              "wait for an event");
  }

  PreparedOp prepareWait(const Op &op) {
    bool marks = op.communicates() && usesNccl(op);
    return [this, &op, event = eventOf(op), marks](OpCall) {
      if (marks && op.isTableOp())
        enqueueAndRecord(gpu.aside(), event, [&] { tableOps->finish(op); });
      follow(gpu.stream(), event);
      if (event == lastLookup)
        lastLookup = nullptr;
      if (marks)
        mark(&op);
    };
  }

  PreparedOp prepareEmbeddings(const Op &op) {
    PreparedOp run = tableOps->prepareEmbeddings(op);
    if (!op.isAsync)
      return run;
    if (!(lookupStream = context.lookupStream.lock()))
      context.lookupStream = lookupStream = gpu.createStream();
    return [this, run, event = eventOf(op)](OpCall call) {
      gpu.order(gpu.stream(), lookupStream.get(), event);
      enqueueAndRecord(lookupStream.get(), event, [&] { run(call); });
      lastLookup = event;
    };
  }

  PreparedOp prepareTables(const Op &op) {
    if (const Channel *channel = workspace.find(op))
      return tableOps->prepareOnChannel(op, *channel);
    return tableOps->preparePacked(
        op, op.groupSize() == 1 ? nullptr : libraryOps.findCommunicator(op),
        [this](const Op &awaited) {
          monitor.mark(&awaited);
          monitor.await();
        });
  }

  PreparedOp prepareCommunication(const Op &op) {
    if (op.isTableOp() && !setup.emulatesPeers())
      return prepareTables(op);
    if (const Channel *channel = workspace.find(op)) {
      PreparedOp run = kernelOps.prepareOnChannel(op, *channel);
      return op.kernel ? run : libraryOps.prepareAround(op, run);
    }
    if (setup.emulatesPeers())
      return standIns->prepareEmulated(op, kernelOps);
    if (op.hasEpilogue)
      return standIns->prepareAfterNccl(op, kernelOps, libraryOps);
    if (!op.hasNorm)
      return libraryOps.prepare(op);
    return [sum = libraryOps.prepare(op),
            norm = kernelOps.prepareNormAlone(op)](OpCall call) {
      sum(call);
      norm(call);
    };
  }

  /// NCCL has no time-out, so such ops are marked, and the host can tell which
  /// is stuck.
  bool usesNccl(const Op &op) const {
    return context.platform.loadNccl && !workspace.find(op);
  }

  cu::Event eventOf(const Op &op) {
    return asyncEvents.try_emplace(op.index, gpu.createEvent())
        .first->second.get();
  }

  GpuContext &context;
  Gpu &gpu;
  Monitor &monitor;
  Workspace &workspace;
  RankSetup setup;
  const Manifest &manifest;
  KernelOps kernelOps;
  Lease lease;
  /// The memory that graphs with this program's calls use.
  std::set<Lease> pins;
  LibraryOps libraryOps;
  /// By their keys in the report.
  std::map<std::string, std::string> fallbacks;
  /// Of each async op: first that it may start, and then that it has ended.
  std::map<int, Owned<cu::Event>> asyncEvents;
  std::optional<StandIns> standIns;
  std::optional<TableOps> tableOps;
  /// For async lookups. Exchanges follow the latest, until it is awaited.
  std::shared_ptr<cu::OpaqueStream> lookupStream;
  cu::Event lastLookup = nullptr;
  std::vector<PreparedOp> ops;
  /// A graph has no marks within it, so its replay counts as this op.
  const Op *firstNcclOp = nullptr;
  std::map<Groups, const Op *> ncclOps;
  bool isCapturingItself = false, isInCallersGraph = false;
  std::vector<Owned<cu::GraphExec>> graphs;
};

} // namespace

std::unique_ptr<Executable> loadProgram(GpuContext &context,
                                        const RankSetup &setup) {
  return std::make_unique<GpuProgram>(context, setup);
}

} // namespace commfuse::runtime::cuda
