//===- EventClock.cpp - Times from events on a GPU's streams --------------===//

#include "devices/cuda/EventClock.h"

#include <map>

namespace commfuse::runtime::cuda {
namespace {

class EventClock final : public StreamClock {
public:
  EventClock(const Gpu &gpu, cu::Stream lookups, std::function<void()> wait)
      : gpu(gpu), lookups(lookups), wait(std::move(wait)),
        link(gpu.createEvent()) {
    this->wait();
    stamp(Track::Stream);
    this->wait();
  }

  bool isRunning() const override { return !gpu.isCapturing(); }

  size_t stampStart(Track track) override {
    // Overlapped work does not start before the rank's stream gets to it.
    if (track != Track::Stream)
      gpu.order(gpu.stream(), streamOf(track), link.get());
    return stamp(track);
  }

  size_t stampEnd(Track track) override { return stamp(track); }

  std::vector<double> read() override {
    for (auto [track, place] : latest)
      if (track != Track::Stream)
        gpu.order(streamOf(track), gpu.stream(), link.get());
    wait();
    // The driver gives a float, which is exact enough only for short times.
    std::vector<double> times;
    times.reserve(stamps.size());
    for (const Stamp &stamp : stamps) {
      float milliseconds;
      gpu.check(gpu.driver.eventElapsedTime(&milliseconds,
                                            stamps[stamp.previous].event.get(),
                                            stamp.event.get()),
                "read an event's time");
      times.push_back(
          times.empty() ? 0 : times[stamp.previous] + 1e3 * milliseconds);
    }
    return times;
  }

private:
  struct Stamp {
    Owned<cu::Event> event;
    /// The one before it on its track, or else the origin.
    size_t previous;
  };

  cu::Stream streamOf(Track track) const {
    if (track == Track::Stream)
      return gpu.stream();
    return track == Track::Lookups ? lookups : gpu.transfer();
  }

  size_t stamp(Track track) {
    cu::Event event;
    gpu.check(gpu.driver.eventCreate(&event, 0), "create an event");
    stamps.push_back({{event, gpu.driver.eventDestroy}, latest[track]});
    gpu.check(gpu.driver.eventRecord(event, streamOf(track)),
              "record an event");
    return latest[track] = stamps.size() - 1;
  }

  const Gpu &gpu;
  cu::Stream lookups;
  std::function<void()> wait;
  Owned<cu::Event> link;
  std::vector<Stamp> stamps;
  std::map<Track, size_t> latest;
};

} // namespace

std::unique_ptr<StreamClock> createEventClock(const Gpu &gpu,
                                              cu::Stream lookups,
                                              std::function<void()> wait) {
  return std::make_unique<EventClock>(gpu, lookups, std::move(wait));
}

} // namespace commfuse::runtime::cuda
