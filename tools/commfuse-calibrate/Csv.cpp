//===- Csv.cpp - Measurements from a table --------------------------------===//

#include "Measurement.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::Error;

using Cells = std::vector<std::string>;

static constexpr StringRef kCollectiveColumns[] = {"collective", "ranks",
                                                   "bytes", "time_us"};
static constexpr StringRef kGemmColumns[] = {"op", "ranks", "m",
                                             "n",  "k",     "unfused_us"};
static constexpr StringRef kOptionalColumns[] = {
    "source", "gpu",   "interconnect", "nodes",   "impl",
    "dtype",  "notes", "gemm_only_us", "fused_us"};
/// These rows hold more than the collective's own time, or cannot be trusted.
static constexpr StringRef kSkippedTags[] = {"[eager]", "[noisy]", "[spike]",
                                             "[staged]"};

/// Takes one record off `text`, as RFC 4180 has it. Nothing if a quote does not
/// close at the end of its field. No parser that both Debian and conda-forge
/// ship reads fields of several lines.
static std::optional<Cells> takeRecord(StringRef &text, char separator) {
  Cells cells(1);
  bool isQuoted = false;
  while (!text.empty()) {
    char c = text.front();
    text = text.drop_front();
    bool isDoubled = c == '"' && isQuoted && text.consume_front("\"");
    if (c == '"' && !isDoubled &&
        (isQuoted || StringRef(cells.back()).trim().empty())) {
      // Otherwise this one opens a field of a later row.
      if (StringRef after = text.ltrim(" \r");
          isQuoted && StringRef(cells.back()).contains('\n') &&
          !after.empty() && after.front() != separator && after.front() != '\n')
        return std::nullopt;
      isQuoted = !isQuoted;
    } else if (c == separator && !isQuoted) {
      cells.emplace_back();
    } else if (c == '\n' && !isQuoted) {
      break;
    } else {
      cells.back() += c;
    }
  }
  if (isQuoted)
    return std::nullopt;
  for (std::string &cell : cells)
    cell = StringRef(cell).trim().str();
  return cells;
}

static std::string normalizeName(StringRef name) {
  std::string plain = name.lower();
  std::replace_if(
      plain.begin(), plain.end(), [](char c) { return c == ' ' || c == '-'; },
      '_');
  return plain;
}

namespace {
struct Header {
  Cells names;
  char separator;
  /// The text after it.
  StringRef rest;

  bool has(StringRef name) const { return llvm::is_contained(names, name); }
  size_t count(ArrayRef<StringRef> columns) const {
    return llvm::count_if(columns, [&](StringRef name) { return has(name); });
  }
  bool isOfGemms() const {
    return count(kGemmColumns) > count(kCollectiveColumns);
  }
};

class Row : public NumberParser {
public:
  Row(const Header &header, Cells cells)
      : header(header), cells(std::move(cells)) {}

  StringRef operator[](StringRef name) const {
    size_t index = llvm::find(header.names, name) - header.names.begin();
    return index < std::min(header.names.size(), cells.size())
               ? StringRef(cells[index])
               : StringRef();
  }
  int64_t count(StringRef name) { return parseCount(name, (*this)[name]); }
  double time(StringRef name) { return parseTime(name, (*this)[name]); }

  template <typename Result>
  Result choose(StringRef name,
                ArrayRef<std::pair<StringRef, Result>> options) {
    if (!header.has(name))
      return options.front().second;
    for (auto [option, result] : options)
      if (normalizeName((*this)[name]) == option)
        return result;
    complain(name,
             "one of " + llvm::join(llvm::make_first_range(options), ", "),
             (*this)[name]);
    return options.front().second;
  }

  Collective readGroup(CollectiveKind kind, const Hints &hints) {
    int64_t ranks = parseCount("ranks", (*this)["ranks"], 2);
    int64_t nodes = header.has("nodes") ? count("nodes")
                                        : std::max<int64_t>(hints.nodes, 1);
    if (nodes > ranks)
      complain("nodes", "at most the number of ranks", std::to_string(nodes));
    return {kind, ranks, nodes};
  }

private:
  const Header &header;
  Cells cells;
};
} // namespace

/// Titles and blank lines may come before it.
static std::optional<Header> findHeader(StringRef text) {
  while (!text.empty()) {
    auto [line, rest] = text.split('\n');
    for (char separator : {',', ';', '\t', '|'}) {
      StringRef record = line;
      Header header{takeRecord(record, separator).value_or(Cells()), separator,
                    rest};
      llvm::transform(header.names, header.names.begin(), normalizeName);
      if (header.count(kCollectiveColumns) > 1 ||
          header.count(kGemmColumns) > 2)
        return header;
    }
    text = rest;
  }
  return std::nullopt;
}

static Error checkColumns(const Header &header) {
  ArrayRef<StringRef> required = kCollectiveColumns;
  if (header.isOfGemms())
    required = kGemmColumns;
  auto known = llvm::to_vector(
      llvm::concat<const StringRef>(required, ArrayRef(kOptionalColumns)));
  for (StringRef name : header.names) {
    if (!name.empty() && llvm::count(header.names, name) > 1)
      return makeError("there are two columns '{0}'", name);
    // Other columns are the user's own, but a near miss is a mistake.
    for (StringRef wanted : known)
      if (!header.has(wanted) && !llvm::is_contained(known, name) &&
          wanted.size() > 3 && name.edit_distance(wanted) == 1)
        return makeError("unknown column '{0}'; is it '{1}'?", name, wanted);
  }
  for (StringRef name : required)
    if (!header.has(name))
      return makeError("column '{0}' is missing; the table needs {1}", name,
                       llvm::join(required, ", "));
  return Error::success();
}

static SmallVector<Measurement, 2> readCollective(Row &row,
                                                  const Hints &hints) {
  std::optional<CollectiveKind> kind = findCollectiveName(row["collective"]);
  if (!kind)
    row.complain("collective",
                 "all_gather, reduce_scatter, all_reduce or all_to_all",
                 row["collective"]);
  Measurement measured;
  measured.collective =
      row.readGroup(kind.value_or(CollectiveKind::AllReduce), hints);
  measured.collective->bytes = row.count("bytes");
  measured.timeUs = row.time("time_us");
  ArrayRef<Method> library = kLibraryMethods, peer = kPeerMethods;
  measured.methods =
      row.choose<ArrayRef<Method>>("impl", {{"nccl", library},
                                            {"library", library},
                                            {"nccl_ring", library.drop_back()},
                                            {"nccl_nvls", library.take_back()},
                                            {"one_shot", peer.slice(0, 1)},
                                            {"two_shot", peer.slice(1, 1)},
                                            {"multimem", peer.slice(2, 1)}});
  return {measured};
}

/// m, n and k are those of the whole product, before it is sharded.
static SmallVector<Measurement, 2> readGemm(Row &row, const Hints &hints) {
  auto kind = row.choose<CollectiveKind>(
      "op", {{"ag_gemm", CollectiveKind::AllGather},
             {"gemm_rs", CollectiveKind::ReduceScatter}});
  auto width = row.choose<int64_t>(
      "dtype", {{"bf16", 2}, {"fp16", 2}, {"f16", 2}, {"fp32", 4}, {"f32", 4}});
  Collective collective = row.readGroup(kind, hints);
  double m = row.count("m"), n = row.count("n"), k = row.count("k");
  bool gathers = kind == CollectiveKind::AllGather;
  collective.bytes = m * (gathers ? k : n) * width;
  (gathers ? n : k) /= collective.members;

  SmallVector<Measurement, 2> found;
  GemmSize size{m, n, k, width, width};
  if (!row["gemm_only_us"].empty())
    found.push_back({.timeUs = row.time("gemm_only_us"), .gemm = size});
  if (!row["unfused_us"].empty() || found.empty())
    found.push_back({.timeUs = row.time("unfused_us"),
                     .collective = collective,
                     .gemm = size});
  return found;
}

static Error readRow(StringRef path, const Header &header, Cells cells,
                     const Hints &hints, Measurements &into) {
  while (!cells.empty() && cells.back().empty())
    cells.pop_back();
  if (cells.empty() || StringRef(cells.front()).starts_with("#") ||
      llvm::equal(llvm::map_range(cells, normalizeName), header.names))
    return Error::success();
  if (cells.size() > header.names.size())
    return makeError("the row has {0} fields, and the header {1}", cells.size(),
                     header.names.size());

  Row row(header, std::move(cells));
  StringRef gpu = row["gpu"];
  if (!hints.gpu.empty() && !gpu.equals_insensitive(hints.gpu)) {
    ++into.skipped["of other GPUs"];
    return Error::success();
  }
  auto found =
      header.isOfGemms() ? readGemm(row, hints) : readCollective(row, hints);
  if (Error error = row.takeError())
    return error;
  into.addDevice(gpu);
  for (StringRef tag : kSkippedTags)
    if (row["notes"].contains_insensitive(tag)) {
      ++into.skipped["tagged " + tag.str()];
      return Error::success();
    }
  for (Measurement &measured : found) {
    measured.assumesOneNode = !header.has("nodes") && !hints.nodes;
    measured.source = row["source"].empty() ? path : row["source"];
    into.rows.push_back(std::move(measured));
  }
  return Error::success();
}

bool mlir::commfuse::isCsv(StringRef text) {
  return findHeader(text).has_value();
}

Error mlir::commfuse::readCsv(StringRef path, StringRef text,
                              const Hints &hints, Measurements &into) {
  std::optional<Header> header = findHeader(text);
  if (!header)
    return makeError("'{0}': no line names the columns {1}", path,
                     llvm::join(ArrayRef(kCollectiveColumns), ", "));
  if (Error error = checkColumns(*header))
    return createFileError(path, std::move(error));
  for (StringRef rest = header->rest; !rest.empty();) {
    StringRef before = text.drop_back(rest.size());
    std::optional<Cells> cells = takeRecord(rest, header->separator);
    if (Error error = cells ? readRow(path, *header, *cells, hints, into)
                            : makeError("a quote is not closed"))
      return createFileError(path, before.count('\n') + 1, std::move(error));
  }
  return Error::success();
}
