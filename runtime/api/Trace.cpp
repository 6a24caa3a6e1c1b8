//===- Trace.cpp - A timeline of a rank's calls and ops -------------------===//

#include "api/Trace.h"

#include "core/Basis.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

namespace commfuse::runtime {
namespace {

using Json = nlohmann::json;

constexpr int kTraceVersion = 1;

Track findTrack(const Trace::Subject &subject) {
  if (!subject.op || !subject.op->isAsync || subject.isJoin)
    return Track::Stream;
  return subject.op->communicates() ? Track::Communication : Track::Lookups;
}

std::string nameOf(const Trace::Subject &subject) {
  if (!subject.op)
    return subject.function->name;
  return (subject.isJoin ? "wait for " : "") + subject.op->describe();
}

std::string categoryOf(const Trace::Subject &subject) {
  if (!subject.op)
    return "call";
  return subject.isJoin ? "wait" : subject.op->schedule->category;
}

/// Viewers count nanoseconds, and a span must not round past its parent's end.
double roundToNanoseconds(double microseconds) {
  return std::round(microseconds * 1000) / 1000;
}

} // namespace

std::optional<size_t> Trace::open(Subject subject) {
  if (streams && !streams->isRunning())
    return std::nullopt;
  if (spans.size() == kMaxSpans) {
    ++dropped;
    return std::nullopt;
  }
  Span &span = spans.emplace_back(Span{subject});
  span.hostStart = Clock::now();
  if (streams) {
    span.track = findTrack(subject);
    span.startStamp = streams->stampStart(span.track);
  }
  return spans.size() - 1;
}

void Trace::close(Span &span) {
  if (streams)
    span.endStamp = streams->stampEnd(span.track);
  span.hostEnd = Clock::now();
}

std::string Trace::finish(const CommfuseRankOptions &options) {
  std::vector<double> stamps;
  if (streams)
    stamps = streams->read();

  Json events = Json::array();
  std::set<Track> tracks;
  auto addSpan = [&](const Span &span, Track track, double start, double end) {
    tracks.insert(track);
    start = roundToNanoseconds(start);
    events.push_back(
        {{"ph", "X"},
         {"name", nameOf(span.subject)},
         {"cat", categoryOf(span.subject)},
         {"pid", options.rank},
         {"tid", track},
         {"ts", start},
         {"dur", roundToNanoseconds(roundToNanoseconds(end) - start)},
         {"args", {{"batch", span.subject.batch}}}});
  };
  auto sinceOrigin = [&](Clock::time_point time) {
    return std::chrono::duration<double, std::micro>(time - origin).count();
  };
  for (const Span &span : spans) {
    addSpan(span, Track::Host, sinceOrigin(span.hostStart),
            sinceOrigin(span.hostEnd));
    if (streams)
      addSpan(span, span.track, stamps[span.startStamp], stamps[span.endStamp]);
  }

  auto addName = [&](const char *of, Track track, const std::string &name) {
    events.push_back({{"ph", "M"},
                      {"name", of},
                      {"pid", options.rank},
                      {"tid", track},
                      {"args", {{"name", name}}}});
  };
  addName("process_name", Track::Host,
          concat("rank ", options.rank, " (", describeBasis(options),
                 options.device == COMMFUSE_SIM ? ": no GPU times)" : ")"));
  const char *const trackNames[] = {streams ? "host, enqueuing" : "host",
                                    "stream", "overlapped communication",
                                    "overlapped lookups"};
  for (Track track : tracks)
    addName("thread_name", track, trackNames[static_cast<int>(track)]);

  return Json{{"traceEvents", std::move(events)},
              {"baseTimeNanoseconds",
               std::chrono::nanoseconds(date.time_since_epoch()).count()},
              {"otherData",
               {{"version", kTraceVersion},
                {"basis", describeBasis(options)},
                {"dropped_spans", dropped}}}}
      .dump();
}

} // namespace commfuse::runtime
