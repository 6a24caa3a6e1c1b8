//===- StreamEntries.cpp - Streams and events -----------------------------===//

#include "sim/driver/Entries.h"
#include "sim/driver/Session.h"

namespace commfuse::runtime::sim {

static cu::Result streamQuery(cu::Stream handle) {
  bool idle = false;
  cu::Result result = callSession([&](Session &session) {
    Stream &stream = session.streamOf(handle);
    session.advance();
    idle = stream.isIdle();
    if (idle)
      session.machine.hostKnows.join(stream.known);
  });
  return result == cu::Result::Success && !idle ? cu::Result::NotReady : result;
}

static cu::Result eventQuery(cu::Event event) {
  bool done = false;
  cu::Result result = callSession([&](Session &session) {
    auto record = session.events[event];
    done = !record || record->done;
    if (record)
      session.machine.hostKnows.join(record->recorded);
  });
  return result == cu::Result::Success && !done ? cu::Result::NotReady : result;
}

static cu::Result eventElapsedTime(float *milliseconds, cu::Event start,
                                   cu::Event end) {
  return callSession([&](Session &session) {
    auto timeOf = [&](cu::Event event) {
      auto record = session.events[event];
      if (!record)
        refuse(cu::Result::InvalidHandle, "the event was never recorded");
      if (!record->done)
        refuse(cu::Result::NotReady, "the event has not completed");
      return record->time;
    };
    *milliseconds =
        std::chrono::duration<float, std::milli>(timeOf(end) - timeOf(start))
            .count();
  });
}

void addStreamEntries(cu::Driver &driver) {
  driver.streamCreate = [](cu::Stream *stream, unsigned) {
    return callSession([&](Session &session) {
      *stream = session.streams.add(
          &session.machine.createStream(session.currentGpu()));
    });
  };
  driver.streamDestroy = [](cu::Stream stream) {
    return callSession([&](Session &session) {
      session.machine.releaseStream(*session.streams.remove(stream));
    });
  };
  driver.streamQuery = streamQuery;
  driver.eventQuery = eventQuery;
  driver.eventElapsedTime = eventElapsedTime;
  driver.streamWaitEvent = [](cu::Stream stream, cu::Event event, unsigned) {
    return callSession([&](Session &session) {
      // An event that was never recorded holds nothing up.
      if (auto record = session.events[event])
        session.enqueue(stream, std::make_shared<WaitOperation>(record));
    });
  };
  driver.eventCreate = [](cu::Event *event, unsigned) {
    return callSession(
        [&](Session &session) { *event = session.events.add(nullptr); });
  };
  driver.eventDestroy = [](cu::Event event) {
    return callSession([&](Session &session) { session.events.remove(event); });
  };
  driver.eventRecord = [](cu::Event event, cu::Stream stream) {
    return callSession([&](Session &session) {
      auto &latest = session.events[event];
      auto record = std::make_shared<RecordOperation>();
      session.enqueue(stream, record);
      latest = record;
    });
  };
}

} // namespace commfuse::runtime::sim
