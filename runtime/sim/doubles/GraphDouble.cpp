//===- GraphDouble.cpp - A double of CUDA graphs --------------------------===//

#include "sim/doubles/GraphDouble.h"

#include "sim/driver/Session.h"

#include <optional>
#include <set>
#include <utility>

namespace commfuse::runtime::cu {

struct OpaqueGraph {
  Stream origin;
  std::vector<std::function<Result()>> steps;
};

struct OpaqueGraphExec : OpaqueGraph {};

} // namespace commfuse::runtime::cu

namespace commfuse::runtime::doubles {
namespace {

using cu::Result;

/// The driver's codes.
constexpr Result kUnsupported{900}, kUnjoined{904}, kIsolated{905},
    kCapturedEvent{907};

struct Capture {
  /// For each stream, the number of its steps that something follows.
  using Position = std::map<cu::Stream, size_t>;

  cu::OpaqueGraph graph;
  std::map<cu::Stream, Position> streams;
  std::map<cu::Event, Position> events;
};

thread_local std::optional<Capture> capture;
/// Those whose latest record is in a graph.
thread_local std::set<cu::Event> capturedEvents;

bool isCaptured(cu::Stream stream) {
  return capture && capture->streams.contains(stream);
}

template <auto Entry, typename... Arguments>
Result forbidInCapture(Arguments... arguments) {
  return capture ? kUnsupported : (sim::getDriver().*Entry)(arguments...);
}

/// For a function whose last argument is a stream.
template <auto Entry, typename... Arguments>
Result freeze(Arguments... arguments) {
  cu::Stream stream = std::get<cu::Stream>(std::tuple(arguments...));
  return enqueueOrCapture(
      stream, [=] { return (sim::getDriver().*Entry)(arguments...); });
}

Result launchKernel(cu::Function function, unsigned x, unsigned y, unsigned z,
                    unsigned blockX, unsigned blockY, unsigned blockZ,
                    unsigned sharedBytes, cu::Stream stream, void **parameters,
                    void **) {
  std::vector<std::string> values;
  Result copied = sim::callSession([&](sim::Session &session) {
    for (const auto &parameter :
         session.functions[function]->kernel->parameters)
      values.emplace_back(static_cast<char *>(*parameters++), parameter.bytes);
  });
  if (copied != Result::Success)
    return copied;
  return enqueueOrCapture(stream, [=]() mutable {
    std::vector<void *> pointers;
    for (std::string &value : values)
      pointers.push_back(value.data());
    return sim::getDriver().launchKernel(function, x, y, z, blockX, blockY,
                                         blockZ, sharedBytes, stream,
                                         pointers.data(), nullptr);
  });
}

Result eventRecord(cu::Event event, cu::Stream stream) {
  capturedEvents.erase(event);
  if (!isCaptured(stream))
    return sim::getDriver().eventRecord(event, stream);
  capturedEvents.insert(event);
  capture->events[event] = capture->streams[stream];
  capture->graph.steps.emplace_back(
      [=] { return sim::getDriver().eventRecord(event, stream); });
  return Result::Success;
}

/// Waiting for a captured event draws a stream into the capture.
Result streamWaitEvent(cu::Stream stream, cu::Event event, unsigned flags) {
  auto wait = [=] {
    return sim::getDriver().streamWaitEvent(stream, event, flags);
  };
  if (!capture || !capture->events.contains(event))
    return isCaptured(stream) ? kIsolated : wait();
  Capture::Position &position = capture->streams[stream];
  for (auto [other, steps] : capture->events[event])
    position[other] = std::max(position[other], steps);
  capture->graph.steps.emplace_back(wait);
  return Result::Success;
}

Result streamEndCapture(cu::Stream stream, cu::Graph *graph) {
  if (!capture || capture->graph.origin != stream)
    return Result::InvalidValue;
  Capture ended = *std::exchange(capture, std::nullopt);
  for (auto &[other, position] : ended.streams)
    if (ended.streams[stream][other] != position[other])
      return kUnjoined;
  *graph = new cu::OpaqueGraph(ended.graph);
  return Result::Success;
}

Result graphLaunch(cu::GraphExec graph, cu::Stream stream) {
  // The steps name their streams, so the double can launch on no other.
  if (stream != graph->origin)
    return Result::InvalidValue;
  for (const auto &step : graph->steps)
    if (Result result = enqueueOrCapture(stream, step);
        result != Result::Success)
      return result;
  return Result::Success;
}

Result getErrorString(Result error, const char **text) {
  static const std::map<Result, const char *> kTexts = {
      {kUnsupported, "that is not allowed during a capture"},
      {kUnjoined, "a stream has not rejoined the capture"},
      {kIsolated, "a capture cannot wait for work outside it"},
      {kCapturedEvent, "the event was recorded in a capture"}};
  if (!kTexts.contains(error))
    return sim::getDriver().getErrorString(error, text);
  *text = kTexts.at(error);
  return Result::Success;
}

cu::Driver addGraphs(cu::Driver driver) {
  using cu::Driver;
  driver.getErrorString = getErrorString;
  driver.memAlloc = forbidInCapture<&Driver::memAlloc>;
  driver.memFree = forbidInCapture<&Driver::memFree>;
  driver.memcpyHtoDAsync = forbidInCapture<&Driver::memcpyHtoDAsync>;
  driver.memcpyDtoHAsync = forbidInCapture<&Driver::memcpyDtoHAsync>;
  driver.streamQuery = forbidInCapture<&Driver::streamQuery>;
  driver.memsetD8Async = freeze<&Driver::memsetD8Async>;
  driver.streamWriteValue32 = freeze<&Driver::streamWriteValue32>;
  driver.memcpyAsync = [](cu::DevicePtr to, cu::DevicePtr from, size_t bytes,
                          cu::Stream stream) {
    auto copy =
        isCaptured(stream) ? sim::copyWithKernel : sim::getDriver().memcpyAsync;
    return enqueueOrCapture(stream,
                            [=] { return copy(to, from, bytes, stream); });
  };
  driver.threadExchangeStreamCaptureMode = [](cu::CaptureMode *) {
    return Result::Success;
  };
  driver.launchKernel = launchKernel;
  driver.eventRecord = eventRecord;
  driver.streamWaitEvent = streamWaitEvent;
  driver.eventQuery = [](cu::Event event) {
    return capturedEvents.contains(event)
               ? kCapturedEvent
               : forbidInCapture<&Driver::eventQuery>(event);
  };
  driver.eventDestroy = [](cu::Event event) {
    capturedEvents.erase(event);
    return sim::getDriver().eventDestroy(event);
  };
  driver.streamBeginCapture = [](cu::Stream stream, cu::CaptureMode) {
    if (capture || !stream)
      return kUnsupported;
    capture = Capture{{stream}, {{stream, {}}}};
    return Result::Success;
  };
  driver.streamEndCapture = streamEndCapture;
  driver.streamIsCapturing = [](cu::Stream stream, cu::CaptureStatus *status) {
    *status = isCaptured(stream) ? cu::CaptureStatus::Active
                                 : cu::CaptureStatus::None;
    return Result::Success;
  };
  driver.graphInstantiate = [](cu::GraphExec *executable, cu::Graph graph,
                               unsigned long long) {
    *executable = new cu::OpaqueGraphExec{*graph};
    return Result::Success;
  };
  driver.graphLaunch = graphLaunch;
  auto destroy = [](auto *graph) {
    delete graph;
    return Result::Success;
  };
  driver.graphDestroy = destroy;
  driver.graphExecDestroy = destroy;
  return driver;
}

} // namespace

const cu::Driver &getDriverWithGraphs() {
  static const cu::Driver driver = addGraphs(sim::getDriver());
  return driver;
}

Result enqueueOrCapture(cu::Stream stream, std::function<Result()> enqueue) {
  if (!isCaptured(stream))
    return enqueue();
  ++capture->streams[stream][stream];
  capture->graph.steps.push_back(std::move(enqueue));
  return Result::Success;
}

} // namespace commfuse::runtime::doubles
