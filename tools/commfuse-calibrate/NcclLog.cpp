//===- NcclLog.cpp - Measurements from the output of nccl-tests -----------===//
//
// A run is a list of ranks, a header and rows. Versions differ in the columns
// between the size and the first time, and only recent ones name the
// collective.
//
//===----------------------------------------------------------------------===//

#include "NcclRun.h"

#include "llvm/ADT/StringExtras.h"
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

/// Bars are those of a table in Markdown.
static Words splitWords(StringRef line) {
  Words words;
  llvm::SplitString(line, words, " \t\r|");
  return words;
}

namespace {
class LogReader {
public:
  LogReader(StringRef path, const Hints &hints, Measurements &into)
      : path(path), hints(hints), into(into) {}

  Error readLine(StringRef line);
  /// Removes the host's name from the end of what precedes a message of NCCL's.
  StringRef dropHost(StringRef start);
  bool isWholeRow(StringRef line) const {
    return isInTable && splitWords(line).size() >= columns.size();
  }
  bool hasSeenTable() const { return !columns.empty(); }
  Error finish() const { return run.finish(); }

private:
  void readRank(ArrayRef<StringRef> match);
  Error startTable(ArrayRef<StringRef> header);
  Error readRow(ArrayRef<StringRef> words);

  StringRef path;
  const Hints &hints;
  Measurements &into;

  /// `next` has what the lines since the last table say.
  NcclRun next, run;
  std::vector<std::string> columns;
  bool isInTable = false;
  llvm::StringSet<> knownHosts;

  Regex rankLine{"^Rank +([0-9]+) +(Group +([0-9]+) +)?Pid +[0-9]+ +on +"
                 "([^ ]+) +device +[0-9]+ +(\\[[^]]*\\])? *(.*)$",
                 Regex::IgnoreCase};
  Regex settings{"^nThread +([0-9]{1,4}) +nGpus +([0-9]{1,4}) ",
                 Regex::IgnoreCase};
  Regex programName{"([a-z_]+)_perf", Regex::IgnoreCase};
  Regex bareRow{"^[0-9]+ +[0-9]+ +(b?float|half|double|u?int|f8e)[0-9m]* ",
                Regex::IgnoreCase};
  Regex leadingField{"^(-?[0-9.]+(e[-+][0-9]+)?|N/A)"};
};
} // namespace

void LogReader::readRank(ArrayRef<StringRef> match) {
  int64_t rank = 0, group = 0;
  match[1].getAsInteger(10, rank);
  match[3].getAsInteger(10, group);
  // An earlier run may have died before its table.
  if (group == 0 && next.lists(rank))
    next.takeRanks({});
  next.addRank(rank, group, match[4]);
  knownHosts.insert(match[4]);
  into.addDevice(match[6].trim());
  isInTable = false;
}

StringRef LogReader::dropHost(StringRef start) {
  size_t begin = start.rfind(' ') + 1;
  StringRef word = start.substr(begin);
  for (size_t skipped : llvm::seq(word.size()))
    if (knownHosts.contains(word.substr(skipped)))
      return start.take_front(begin + skipped);
  Words match;
  if (begin != 0 && leadingField.match(word, &match))
    return start.take_front(begin + match[0].size());
  if (start.take_front(begin).trim().empty())
    knownHosts.insert(word);
  return start.take_front(begin);
}

Error LogReader::startTable(ArrayRef<StringRef> header) {
  if (Error error = run.finish())
    return error;
  columns.clear();
  for (StringRef word : header)
    columns.push_back(word.lower());
  // A table without ranks before it goes on with the same ones.
  if (!next.listsRanks() && !next.ranksPerProcess) {
    next.takeRanks(run);
    next.ranksPerProcess = run.ranksPerProcess;
  }
  run = std::exchange(next, {});
  isInTable = true;
  if (llvm::is_contained(columns, "cputime"))
    return makeError("field 'time' is missing: the run has the CPU's times, "
                     "from -C 1");
  for (StringRef name : {"size", "time", "algbw"})
    if (!llvm::is_contained(columns, name))
      return makeError("field '{0}' is missing from the header", name);
  return Error::success();
}

Error LogReader::readRow(ArrayRef<StringRef> words) {
  NcclRow row;
  for (StringRef column : columns) {
    // Some versions leave these two blank.
    bool isBlank = words.empty() ||
                   (column == "redop" && !isName(words.front())) ||
                   (column == "root" && words.front().contains('.'));
    if (column.ends_with("wrong") || column == "error")
      column = row.contains("check") ? "in-place check" : "check";
    row.emplace(column, isBlank ? "" : words.consume_front().lower());
  }
  for (StringRef check : {"check", "in-place check"})
    if (row[check] == "n/a")
      row[check] = "N/A";
  return run.addRow(std::move(row), path, hints, into);
}

Error LogReader::readLine(StringRef line) {
  bool isComment = line.consume_front("#") || line.consume_front("\\#");
  line = line.ltrim("| \t");
  Words match, words = splitWords(line);
  if (rankLine.match(line, &match)) {
    readRank(match);
    return Error::success();
  }
  if (settings.match(line, &match)) {
    next.ranksPerProcess =
        std::stoi(match[1].str()) * std::stoi(match[2].str());
    isInTable = false;
    return Error::success();
  }
  if (programName.match(line, &match)) {
    if (!line.contains_insensitive("concluded")) {
      next.program = match[1].lower();
      isInTable = false;
    }
    return Error::success();
  }
  auto has = [&](StringRef word) {
    return llvm::any_of(
        words, [&](StringRef other) { return other.equals_insensitive(word); });
  };
  if (has("busbw") && (has("size") || has("algbw")))
    return startTable(words);
  if (has("(ms)") && has("(B)"))
    run.unitUs = 1e3;
  if (line.contains_insensitive("Avg bus bandwidth"))
    isInTable = false;
  // Warnings and other output between the rows are mostly words.
  if (isComment || words.size() < 3 ||
      2 * static_cast<size_t>(llvm::count_if(words, isNumber)) <=
          words.size()) {
    if (std::optional<CollectiveKind> named = findCollectiveName(line))
      next.title = named;
    return Error::success();
  }
  if (!isInTable && bareRow.match(llvm::join(words, " "))) {
    // Its header was cut off. Rows of 13 fields have a root.
    Words header = splitWords("size count type redop root time algbw busbw "
                              "error time algbw busbw error");
    if (words.size() < header.size() && !has("-1"))
      llvm::erase(header, "root");
    if (Error error = startTable(header))
      return error;
  }
  return isInTable ? readRow(words) : Error::success();
}

Error mlir::commfuse::readNcclLog(StringRef path, StringRef text,
                                  const Hints &hints, Measurements &into) {
  // A terminal's colours, and the rank that mpirun puts before each write.
  Regex tag("\x1B\\[[0-9;?]*[A-Za-z]|\\[[0-9,]+\\](<std(out|err)>:)?");
  // What srun, job logs and a quotation put before a line.
  Regex prefix("^ *([0-9]{4}-[-0-9]+T[^ ]+ |\\[[^]]*\\]|> ?|"
               "[0-9]+: |\\([^)]*pid=[^)]*\\))+");
  // NCCL's own messages may break into a row, which goes on in the next line.
  Regex message(":[0-9]+:[0-9]+ +([^ ]+ )?NCCL (INFO|WARN).*",
                Regex::IgnoreCase);
  Regex timestamp("\\[[-0-9:. ]+\\] *$");

  LogReader reader(path, hints, into);
  std::string pending;
  size_t number = 0;
  for (StringRef raw : llvm::concat<const StringRef>(
           llvm::to_vector(llvm::split(text, '\n')), Words{""})) {
    ++number;
    std::string line = raw.str();
    while (tag.match(line))
      line = tag.sub("", line);
    line = prefix.sub("", line);
    bool isBroken = message.match(line);
    if (isBroken)
      line = timestamp.sub("", reader.dropHost(message.sub("", line)));
    pending += " " + line;
    if (isBroken && !reader.isWholeRow(pending))
      continue;
    if (Error error = reader.readLine(StringRef(pending).trim()))
      return createFileError(path, number, std::move(error));
    pending.clear();
  }
  if (!reader.hasSeenTable())
    return makeError("'{0}' is neither the output of nccl-tests, whose header "
                     "has size, time, algbw and busbw, nor a CSV file with the "
                     "columns collective, ranks, bytes and time_us",
                     path);
  if (Error error = reader.finish())
    return createFileError(path, std::move(error));
  return Error::success();
}
