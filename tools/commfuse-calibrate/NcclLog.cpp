//===- NcclLog.cpp - Measurements from the output of nccl-tests -----------===//
//
// A run is a list of ranks, a header and rows. Versions differ in the columns
// between the size and the first time, and only recent ones name the
// collective.
//
//===----------------------------------------------------------------------===//

#include "Measurement.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Regex.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::Error;
using llvm::Regex;

using Words = SmallVector<StringRef>;

static bool isNumber(StringRef word) {
  double unused;
  return llvm::to_float(word, unused);
}

/// Such as "float" or "sum", but not "nan".
static bool isName(StringRef word) {
  return llvm::isAlpha(word.front()) && !isNumber(word);
}

static int64_t getTypeBytes(StringRef type) {
  if (type.contains("64") || type == "double")
    return 8;
  if (type.contains("16") || type == "half")
    return 2;
  return type.contains('8') || type == "char" ? 1 : 4;
}

namespace {
class LogReader {
public:
  LogReader(StringRef path, const Hints &hints, Measurements &into)
      : path(path), hints(hints), into(into) {}

  Error readLine(StringRef line);
  bool hasSeenHeader() const { return !columns.empty(); }

private:
  void readRank(ArrayRef<StringRef> match);
  Error readHeader(Words words);
  Error readRow(const Words &words);
  std::optional<LaunchKind> inferKind(double bytes, double countedBytes,
                                      StringRef reduction,
                                      const Words &words) const;

  StringRef path;
  const Hints &hints;
  Measurements &into;

  /// What the lines since the last header say of the next run.
  struct Run {
    std::string program;
    llvm::StringSet<> ranks, hosts;
  } next, run;
  std::vector<std::string> columns;
  double unitUs = 1;
  bool isInTable = false;

  Regex rankLine{"^# *Rank +([0-9]+) +(Group +([0-9]+) +)?Pid +[0-9]+ +on +"
                 "([^ ]+) +device +[0-9]+ +(\\[[^]]*\\])? *(.*)$",
                 Regex::IgnoreCase};
  Regex programName{"([a-z_]+)_perf", Regex::IgnoreCase};
};
} // namespace

void LogReader::readRank(ArrayRef<StringRef> match) {
  // A split run has several groups, which are alike.
  if (!match[3].empty() && match[3] != "0")
    return;
  // An earlier run may have died before its table.
  if (!next.ranks.insert(match[1]).second) {
    next.ranks = {match[1]};
    next.hosts.clear();
  }
  next.hosts.insert(match[4]);
  if (into.device.empty())
    into.device = match[6].trim();
}

Error LogReader::readHeader(Words words) {
  columns.clear();
  for (StringRef word : words)
    columns.push_back(word.lower());
  // A header without ranks before it goes on with the same ones.
  if (next.ranks.empty()) {
    next.ranks = run.ranks;
    next.hosts = run.hosts;
  }
  run = std::exchange(next, {});
  unitUs = 1;
  isInTable = true;
  if (llvm::is_contained(columns, "cputime"))
    return makeError("field 'time' is missing: the run has the CPU's times, "
                     "from -C 1");
  for (StringRef name : {"size", "time", "algbw"})
    if (!llvm::is_contained(columns, name))
      return makeError("field '{0}' is missing from the header", name);
  return Error::success();
}

/// Only all-reduce counts the whole buffer, and only all-to-all has no check in
/// place.
std::optional<LaunchKind> LogReader::inferKind(double bytes,
                                               double countedBytes,
                                               StringRef reduction,
                                               const Words &words) const {
  bool reduces = !reduction.empty() && reduction != "none";
  if (countedBytes == bytes)
    return reduces ? std::optional(LaunchKind::AllReduce) : std::nullopt;
  if (reduces)
    return LaunchKind::ReduceScatter;
  size_t unchecked = llvm::count(words, "N/A");
  if (unchecked == 2)
    return std::nullopt;
  return unchecked ? LaunchKind::AllToAll : LaunchKind::AllGather;
}

Error LogReader::readRow(const Words &words) {
  NumberParser parser;
  std::map<StringRef, StringRef> fields;
  ArrayRef<StringRef> rest = words;
  for (StringRef column : columns) {
    // Some versions leave these two blank.
    if (rest.empty() || (column == "redop" && !isName(rest.front())) ||
        (column == "root" && rest.front().contains('.')))
      continue;
    // The first of each is out of place.
    fields.emplace(column, rest.consume_front());
  }
  double bytes = parser.parseCount("size", fields["size"], 0);
  double count = fields.count("count")
                     ? parser.parseCount("count", fields["count"], 0)
                     : 0;
  if (bytes == 0)
    return parser.takeError();
  double us = unitUs * parser.parseTime("time", fields["time"]);
  // A lost or doubled field shows as a bandwidth that is not size / time.
  double stated = 0, gbPerS = bytes / us / 1e3;
  // Until 2020 some tests gave the bus bandwidth for both, which is up to half.
  bool isBus = fields["algbw"] == fields["busbw"];
  if (!llvm::to_float(fields["algbw"], stated) ||
      !(stated <= 1.1 * gbPerS + 0.011 &&
        stated >= (isBus ? 0.45 : 0.9) * gbPerS - 0.011))
    parser.complain("algbw",
                    llvm::formatv("size / time, which is {0:F2}", gbPerS).str(),
                    fields["algbw"]);
  if (Error error = parser.takeError())
    return error;

  std::optional<LaunchKind> kind = findCollectiveName(run.program);
  bool isRooted = !fields["root"].empty() && fields["root"] != "-1";
  if (isRooted || (!kind && !run.program.empty())) {
    ++into.skipped["of other collectives"];
    return Error::success();
  }
  if (!kind)
    kind = hints.collective;
  if (!kind)
    kind = inferKind(bytes, count * getTypeBytes(fields["type"]),
                     fields["redop"], words);
  if (!kind)
    kind = findCollectiveName(llvm::sys::path::filename(path));
  if (!kind)
    return makeError("the log does not say which collective this is; give "
                     "--collective");

  int64_t ranks = hints.ranks ? hints.ranks : run.ranks.size();
  int64_t nodes =
      hints.nodes ? hints.nodes : std::max<int64_t>(run.hosts.size(), 1);
  if (ranks == 0)
    return makeError("the log does not list its ranks; give --ranks");
  if (nodes > ranks)
    return makeError("there are {0} nodes, but only {1} ranks", nodes, ranks);
  if (ranks == 1) {
    ++into.skipped["of a single rank"];
    return Error::success();
  }
  // The bus bandwidth reveals a wrong collective, or a shortened rank list.
  double bus = 0,
         factor = (1 - 1.0 / ranks) * (kind == LaunchKind::AllReduce ? 2 : 1);
  if (!isBus && llvm::to_float(fields["busbw"], bus) &&
      std::abs(bus - stated * factor) > 0.021 + 0.005 * bus)
    return makeError("field 'busbw' is {0}, but {1} on {2} ranks gives {3:F2}; "
                     "give --ranks and --nodes, or --collective",
                     fields["busbw"], stringifyLaunchKind(*kind), ranks,
                     stated * factor);
  into.rows.push_back({path.str(), us, Collective{*kind, ranks, nodes, bytes}});
  return Error::success();
}

Error LogReader::readLine(StringRef line) {
  Words match, words;
  if (rankLine.match(line, &match)) {
    readRank(match);
    return Error::success();
  }
  if (programName.match(line, &match) && !line.contains("concluded")) {
    next.program = match[1];
    return Error::success();
  }
  bool isComment = line.consume_front("#");
  llvm::SplitString(line, words);
  auto has = [&](StringRef word) {
    return llvm::any_of(
        words, [&](StringRef other) { return other.equals_insensitive(word); });
  };
  if (has("busbw") && isComment)
    return readHeader(words);
  if (has("(ms)") && has("(B)"))
    unitUs = 1e3;
  if (line.contains_insensitive("Avg bus bandwidth"))
    isInTable = false;
  // Warnings and other output between the rows are mostly words.
  if (isInTable && !isComment && words.size() >= 3 &&
      2 * static_cast<size_t>(llvm::count_if(words, isNumber)) > words.size())
    return readRow(words);
  return Error::success();
}

Error mlir::commfuse::readNcclLog(StringRef path, StringRef text,
                                  const Hints &hints, Measurements &into) {
  // A terminal's colours, and the rank that mpirun puts before each write.
  Regex tag("\x1B\\[[0-9;?]*[A-Za-z]|\\[[0-9,]+\\](<std(out|err)>:)?");
  // What srun and job logs put before a line.
  Regex prefix("^ *([0-9]{4}-[-0-9]+T[^ ]+ |\\[[^]]*\\]|"
               "[0-9]+: |\\([^)]*pid=[^)]*\\))+");
  // NCCL's own messages may break into a row, which goes on in the next line.
  Regex message(
      "(\\[[-0-9: ]+\\] )?[^ ]+:[0-9]+:[0-9]+ +([^ ]+ )?NCCL (INFO|WARN).*");

  LogReader reader(path, hints, into);
  std::string pending;
  size_t number = 0;
  for (StringRef raw : llvm::split(text, '\n')) {
    ++number;
    std::string line = raw.str();
    while (tag.match(line))
      line = tag.sub("", line);
    line = prefix.sub("", line);
    pending += " " + message.sub("", line);
    if (message.match(line))
      continue;
    if (Error error = reader.readLine(StringRef(pending).trim()))
      return createFileError(path, number, std::move(error));
    pending.clear();
  }
  if (!reader.hasSeenHeader())
    return makeError("'{0}' is neither the output of nccl-tests, whose header "
                     "has size, time, algbw and busbw, nor a CSV file with the "
                     "columns collective, ranks, bytes and time_us",
                     path);
  return Error::success();
}
