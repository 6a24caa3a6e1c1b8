//===- PlanPage.cpp - The plan as a web page ------------------------------===//
//
// The template escapes every value, so the user's names stay text.
//
//===----------------------------------------------------------------------===//

#include "PlanCharts.h"

#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Mustache.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;
using llvm::formatv;

static constexpr StringLiteral kPage =
#include "commfuse/Report/PlanPage.inc"
    ;

namespace {
class SourceLines {
public:
  /// Empty if there is no such file or line.
  std::string quote(Location loc) {
    auto place = loc->findInstanceOf<FileLineColLoc>();
    unsigned buffer = place ? open(place.getFilename()) : 0;
    SMLoc start =
        buffer ? sources.FindLocForLineAndColumn(buffer, place.getLine(), 1)
               : SMLoc();
    if (!start.isValid())
      return "";
    constexpr size_t kLongest = 300;
    const char *first = start.getPointer();
    StringRef rest(first,
                   sources.getMemoryBuffer(buffer)->getBufferEnd() - first);
    return toPlainText(rest.take_front(kLongest).split('\n').first.trim());
  }

private:
  unsigned open(StringRef path) {
    auto [entry, isNew] = buffers.try_emplace(path, 0);
    if (isNew && llvm::sys::fs::is_regular_file(path))
      if (auto file = llvm::MemoryBuffer::getFile(path))
        entry->second = sources.AddNewSourceBuffer(std::move(*file), SMLoc());
    return entry->second;
  }

  llvm::SourceMgr sources;
  llvm::StringMap<unsigned> buffers;
};
} // namespace

static std::string toPercent(double part, double whole) {
  return formatv("{0:F4}", whole > 0 ? 100 * part / whole : 0.0);
}

static json::Object describeSchedule(StringRef title,
                                     const Plan::Schedule &schedule,
                                     double widthUs) {
  constexpr StringRef kLanes[] = {"Host thread", "Compute", "Copy engines",
                                  "Links"};
  json::Array spans[std::size(kLanes)], lanes;
  for (const Span &span : schedule.spans)
    spans[llvm::to_underlying(span.lane)].push_back(
        json::Object{{"label", span.label},
                     {"left", toPercent(span.startUs, widthUs)},
                     {"width", toPercent(span.endUs - span.startUs, widthUs)},
                     {"from", formatTime(span.startUs)},
                     {"time", formatTime(span.endUs - span.startUs)},
                     {"location", toPlainText(describeLocation(span.loc))}});
  for (auto [index, name] : llvm::enumerate(kLanes))
    lanes.push_back(json::Object{
        {"name", name}, {"colour", index}, {"spans", std::move(spans[index])}});
  return json::Object{{"title", title},
                      {"time", formatTime(schedule.timeUs)},
                      {"lanes", std::move(lanes)}};
}

/// Four to ten, at round times.
static json::Array describeTicks(double widthUs) {
  json::Array ticks;
  if (widthUs == 0)
    return ticks;
  double step = std::pow(10, std::floor(std::log10(widthUs)));
  step /= widthUs < 2 * step ? 5 : widthUs < 5 * step ? 2 : 1;
  for (int index = 0; index * step < 0.95 * widthUs; ++index)
    ticks.push_back(json::Object{{"left", toPercent(index * step, widthUs)},
                                 {"label", formatTime(index * step)}});
  return ticks;
}

static json::Object describeEntry(const Plan::Entry &entry,
                                  SourceLines &lines) {
  const Decision &decision = entry.decision;
  double slowest = 0;
  for (const Decision::Alternative &alternative : decision.alternatives)
    slowest = std::max(slowest, alternative.us);
  json::Array alternatives;
  for (const auto &[choice, us] : decision.alternatives)
    alternatives.push_back(json::Object{{"name", choice},
                                        {"time", formatTime(us)},
                                        {"width", toPercent(us, slowest)},
                                        {"chosen", choice == decision.choice}});
  std::string line = lines.quote(entry.loc);
  return json::Object{{"kind", decision.kind},
                      {"choice", decision.choice},
                      {"measured", decision.isMeasured},
                      {"reason", toPlainText(decision.reason)},
                      {"location", toPlainText(describeLocation(entry.loc))},
                      {"quoted", !line.empty()},
                      {"line", line},
                      {"alternatives", std::move(alternatives)}};
}

static json::Object describeFunction(const Plan::Function &function,
                                     SourceLines &lines) {
  double before = function.baseline.timeUs, after = function.planned.timeUs;
  double widthUs = std::max(before, after);
  json::Array decisions;
  for (const Plan::Entry &entry : function.entries)
    decisions.push_back(describeEntry(entry, lines));
  return json::Object{
      {"name", toPlainText(function.name)},
      {"time", formatTime(after)},
      {"baseline", formatTime(before)},
      {"speedup", formatv("{0:F2}", after > 0 ? before / after : 1.0)},
      {"schedules",
       json::Array{describeSchedule("Before", function.baseline, widthUs),
                   describeSchedule("After", function.planned, widthUs)}},
      {"ticks", describeTicks(widthUs)},
      {"decisions", std::move(decisions)}};
}

void Plan::printHtml(raw_ostream &out) const {
  SourceLines lines;
  json::Array described, sources;
  for (const Function &function : functions)
    described.push_back(describeFunction(function, lines));
  for (StringRef source : target.sources) {
    source.consume_front("https://");
    sources.push_back(toPlainText(source));
  }

  llvm::BumpPtrAllocator allocator;
  llvm::StringSaver saver(allocator);
  llvm::mustache::MustacheContext context(allocator, saver);
  llvm::mustache::Template(kPage, context)
      .render(json::Object{{"target", toPlainText(target.name)},
                           {"basis", describeBasis()},
                           {"ranks", ranks},
                           {"functions", std::move(described)},
                           {"charts", describeCharts(*this)},
                           {"sources", std::move(sources)}},
              out);
}
