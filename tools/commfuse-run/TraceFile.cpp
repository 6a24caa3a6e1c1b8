//===- TraceFile.cpp - One trace from those of all ranks ------------------===//

#include "TraceFile.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

namespace commfuse::run {
namespace {

using Json = nlohmann::json;

/// Takes the events out of `trace`, and moves them to the clock of `base`.
std::string takeEvents(Json &trace, int64_t base) {
  int64_t delay = trace.at("baseTimeNanoseconds").get<int64_t>() - base;
  std::string text;
  for (Json &event : trace.at("traceEvents")) {
    if (event.contains("ts"))
      event["ts"] = (std::round(event["ts"].get<double>() * 1e3) + delay) / 1e3;
    text += event.dump() + ",\n";
  }
  trace.erase("traceEvents");
  trace["baseTimeNanoseconds"] = base;
  return text;
}

} // namespace

TraceFile::TraceFile(int ranks)
    : ranks(ranks), file(memfd_create("commfuse-trace", MFD_CLOEXEC)) {
  if (!file)
    failWithErrno("cannot make room for a trace");
}

void TraceFile::writeAt(size_t offset, std::string_view text) const {
  if (lseek(file.get(), offset, SEEK_SET) < 0 ||
      !file.writeAll(std::as_bytes(std::span(text))))
    failWithErrno("cannot keep the trace");
}

void TraceFile::collect(CommfuseRank *rank, int index,
                        Participant &member) const {
  const char *text = commfuseFinishTrace(rank);
  if (!text)
    fail(commfuseGetLastError());
  auto gather = [&](int64_t own) {
    std::vector<int64_t> all(ranks);
    member.allGather(&own, all.data(), sizeof(own));
    return all;
  };
  Json trace = Json::parse(text);
  std::string events = takeEvents(
      trace, std::ranges::min(gather(trace.at("baseTimeNanoseconds"))));
  Json &dropped = trace.at("otherData").at("dropped_spans");
  dropped = std::ranges::max(gather(dropped));
  if (index == 0 && dropped != 0)
    std::fprintf(stderr,
                 "commfuse-run: note: the trace is full, and lacks a rank's "
                 "last %s calls and ops\n",
                 dropped.dump().c_str());

  std::string_view head = "{\"traceEvents\":[\n";
  std::vector<int64_t> lengths = gather(events.size());
  std::vector<size_t> offsets = {head.size()};
  for (int64_t length : lengths)
    offsets.push_back(offsets.back() + length);

  // In pieces, so that no other rank has to hold the events of all.
  constexpr int64_t kPieceBytes = 16 << 10;
  events.resize(alignUp(std::ranges::max(lengths), kPieceBytes));
  std::string pieces(ranks * kPieceBytes, '\0');
  for (size_t start = 0; start < events.size(); start += kPieceBytes) {
    member.allGather(events.data() + start, pieces.data(), kPieceBytes);
    for (int peer = 0; index == 0 && peer < ranks; ++peer) {
      int64_t left = lengths[peer] - static_cast<int64_t>(start);
      writeAt(
          offsets[peer] + start,
          std::string_view(pieces).substr(
              peer * kPieceBytes, std::clamp<int64_t>(left, 0, kPieceBytes)));
    }
  }
  if (index != 0)
    return;
  writeAt(0, head);
  // Over the last event's comma.
  writeAt(offsets.back() - 2, "],\n" + trace.dump().substr(1) + "\n");
}

Mapping TraceFile::read() const {
  return {static_cast<size_t>(lseek(file.get(), 0, SEEK_END)), PROT_READ,
          MAP_PRIVATE, file.get()};
}

} // namespace commfuse::run
