//===- GpuDevice.cpp - A rank on a real or simulated GPU ------------------===//

#include "cuda/GpuDevice.h"

#include "core/CallLog.h"
#include "cuda/EventClock.h"
#include "cuda/PeerMemory.h"
#include "cuda/Progress.h"
#include "cuda/StandIns.h"
#include "cuda/TableOps.h"
#include "cuda/Tracing.h"

#include <nlohmann/json.hpp>

namespace commfuse::runtime::cuda {
namespace {

/// Lets a kernel's time-out, which knows the missing rank, come before ours.
constexpr Milliseconds kGrace(1000);
/// A first launch can include compiling PTX.
constexpr Milliseconds kSetUpPatience = std::chrono::minutes(2);

class GpuDevice final : public Device {
public:
  GpuDevice(const RankSetup &setup, Platform given)
      : setup(setup), platform(std::move(given)), callLog(setup),
        gpu(platform.driver, platform.gpu), kernelOps(gpu, setup),
        libraryOps(gpu, platform, setup),
        progress(gpu, isSimulated(), [this] { checkHealth(); }) {
    auto waitInSetUp = [&] {
      await(std::max(setup.timeout(), kSetUpPatience));
    };
    peerMemory.emplace(gpu, platform, setup, waitInSetUp);
    for (const Op &op : setup.program.manifest.ops)
      ops.push_back(addTraceRange(op, prepare(op)));
    libraryOps.finishPreparing(waitInSetUp);
    if (tableOps)
      tableOps->warmUp();
    waitInSetUp();
    libraryOps.endWarmUp();
    gpu.leave();
  }

  ~GpuDevice() override { gpu.enter(); }

  void enter() override { gpu.check(gpu.enter(), "use the GPU"); }
  void leave() noexcept override { gpu.leave(); }

  Address allocate(size_t bytes) override { return gpu.allocate(bytes); }
  Address allocateScratch(size_t bytes) override {
    return peerMemory->scratch() ? peerMemory->scratch() : allocate(bytes);
  }
  bool free(Address address) override { return gpu.free(address); }

  void copyToDevice(Address to, const void *from, size_t bytes) override {
    gpu.upload(to, from, bytes);
    // If `from` is pinned, the copy has only been enqueued.
    await(setup.timeout() + kGrace);
  }

  void copyToHost(void *to, Address from, size_t bytes) override {
    gpu.download(to, from, bytes);
    await(setup.timeout() + kGrace);
  }

  void announceCall(size_t function, int64_t batch) override {
    callLog.add(function, batch);
  }

  void runOp(const OpCall &call) override { ops[call.op.index](call); }

  void endCall() override { mark(nullptr); }

  void *stream() const override { return gpu.stream(); }
  void setStream(void *stream) override {
    gpu.moveTo(static_cast<cu::Stream>(stream));
  }

  std::function<void()> capture(const std::function<void()> &call) override {
    return [this, graph = graphs.emplace_back(gpu.capture(call)).get()] {
      gpu.check(gpu.driver.graphLaunch(graph, gpu.stream()), "replay a call");
      endCall();
    };
  }

  void wait() override {
    await(setup.timeout() + kGrace);
    checkPeers();
    if (tableOps)
      tableOps->checkFault();
    if (standIns)
      standIns->checkFailure();
  }

  std::unique_ptr<StreamClock> createClock() override {
    return createEventClock(gpu, lookupStream ? lookupStream->get() : nullptr,
                            [this] { wait(); });
  }

  void disconnect() override {
    // A peer's last signal to this rank can come after this rank has finished.
    setup.bootstrap.barrier();
    graphs.clear();
    peerMemory->close();
    libraryOps.close();
  }

  void abandon() noexcept override {
    abortLibraries();
    peerMemory->abandon();
  }

  void report(nlohmann::json &object) override {
    object = {{"device", isSimulated() ? "sim" : "cuda"},
              {"gpu", gpu.description.name},
              {"virtual_ranks", setup.options.shareGpu != 0},
              {"collectives", platform.loadNccl ? "nccl" : "copies"}};
    peerMemory->report(object);
    if (uint64_t pieces = libraryOps.countPieces())
      object["fused_pieces"] = pieces;
    if (setup.emulatesPeers())
      object["collectives"] = "emulated";
    if (isSimulated())
      object["sim_counters"] = nlohmann::json::parse(platform.countersAsJson());
  }

private:
  bool isSimulated() const { return platform.simulator != nullptr; }

  void checkHealth() {
    callLog.check();
    try {
      libraryOps.checkHealth();
    } catch (const Error &error) {
      const Op *op = progress.pendingOp();
      fail(op ? concat(op->describe(), " with ", describePeers(*op), ": ") : "",
           error.what(), callLog.describeLaggard());
    }
  }

  void abortLibraries() {
    graphs.clear();
    libraryOps.abort();
  }

  PreparedOp prepare(const Op &op) {
    if (op.kind == OpKind::Wait)
      return prepareWait(setup.program.manifest.ops[op.awaited]);
    if (op.isTableOp() && !tableOps)
      tableOps.emplace(gpu, kernelOps.getKernels(), setup);
    if (op.isTableOp() && !op.communicates())
      return prepareEmbeddings(op);
    if (!op.communicates()) {
      bool usesLibrary = op.kind == OpKind::Gemm && !op.kernel;
      return usesLibrary ? libraryOps.prepare(op) : kernelOps.prepareLocal(op);
    }
    PreparedOp run = prepareCommunication(op);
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
    if (!lookupStream)
      lookupStream = gpu.createStream();
    return [this, run, event = eventOf(op)](OpCall call) {
      gpu.order(gpu.stream(), lookupStream->get(), event);
      enqueueAndRecord(lookupStream->get(), event, [&] { run(call); });
      lastLookup = event;
    };
  }

  PreparedOp prepareTables(const Op &op) {
    if (const Channel *channel = peerMemory->find(op))
      return tableOps->prepareOnChannel(op, *channel);
    return tableOps->preparePacked(
        op, op.groupSize() == 1 ? nullptr : libraryOps.findCommunicator(op),
        [this](const Op &awaited) {
          mark(&awaited);
          await(setup.timeout() + kGrace);
        });
  }

  PreparedOp prepareCommunication(const Op &op) {
    if (op.isTableOp() && !setup.emulatesPeers())
      return prepareTables(op);
    if (const Channel *channel = peerMemory->find(op)) {
      PreparedOp run = kernelOps.prepareOnChannel(op, *channel);
      return op.kernel ? run : libraryOps.prepareAround(op, run);
    }
    if (!standIns && (setup.emulatesPeers() || op.hasEpilogue))
      standIns.emplace(gpu, setup);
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
    return platform.loadNccl && !peerMemory->find(op);
  }

  cu::Event eventOf(const Op &op) {
    return asyncEvents.try_emplace(op.index, gpu.createEvent())
        .first->second.get();
  }

  void mark(const Op *op) {
    // An event in a graph cannot be queried.
    if (gpu.isCapturing())
      return;
    progress.mark(op);
    if (progress.isFull())
      await(setup.timeout() + kGrace, Progress::kMarks / 2);
  }

  void await(Milliseconds patience, size_t marksLeft = 0) {
    if (progress.wait(patience, marksLeft))
      return;
    std::string stall = describeStall(patience);
    // A kernel may have given up first, and left the stream to a collective.
    abortLibraries();
    if (peerMemory && progress.wait(kGrace)) {
      checkPeers();
      if (tableOps)
        tableOps->failWith(stall);
    }
    fail(stall);
  }

  void checkPeers() const {
    try {
      peerMemory->checkFailure();
    } catch (const Error &timeOut) {
      if (tableOps)
        tableOps->failWith(timeOut.what());
      throw;
    }
  }

  std::string describeStall(Milliseconds waited) const {
    const Op *op = progress.pendingOp();
    if (!op)
      return concat("timed out after ", waited.count(),
                    " ms without progress on the GPU",
                    callLog.describeLaggard(),
                    isSimulated() ? "\n" + platform.describeWaits() : "");
    return concat(op->describe(), " timed out after ", waited.count(),
                  " ms in NCCL, waiting for ", describePeers(*op),
                  callLog.describeLaggard());
  }

  std::string describePeers(const Op &op) const {
    return Membership(op.groups, setup.bootstrap.rank).describeOthers();
  }

  RankSetup setup;
  Platform platform;
  CallLog callLog;
  Gpu gpu;
  KernelOps kernelOps;
  LibraryOps libraryOps;
  Progress progress;
  std::optional<PeerMemory> peerMemory;
  /// Of each async op: first that it may start, and then that it has ended.
  std::map<int, Owned<cu::Event>> asyncEvents;
  std::optional<StandIns> standIns;
  std::optional<TableOps> tableOps;
  /// For async lookups. Exchanges follow the latest, until it is awaited.
  std::optional<Owned<cu::Stream>> lookupStream;
  cu::Event lastLookup = nullptr;
  std::vector<PreparedOp> ops;
  /// These go before NCCL does, which waits for the graphs that hold its work.
  std::vector<Owned<cu::GraphExec>> graphs;
};

} // namespace

std::unique_ptr<Device> createDevice(const RankSetup &setup,
                                     Platform platform) {
  return std::make_unique<GpuDevice>(setup, std::move(platform));
}

} // namespace commfuse::runtime::cuda
