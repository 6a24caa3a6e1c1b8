//===- NcclRun.cpp - One run of nccl-tests --------------------------------===//

#include "NcclRun.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::Error;
using llvm::Expected;

/// 0 if unknown.
static int64_t getTypeBytes(StringRef type) {
  if (type.contains("64") || type == "double")
    return 8;
  if (type.contains("16") || type == "half")
    return 2;
  if (type.contains('8') || type == "char")
    return 1;
  return type.contains("int") || type.starts_with("float") ? 4 : 0;
}

void NcclRun::addRank(int64_t rank, int64_t group, StringRef host) {
  isSplit |= group != 0;
  if (group != 0)
    return;
  ranks.insert(rank);
  hosts.insert(host);
}

void NcclRun::takeRanks(const NcclRun &other) {
  ranks = other.ranks;
  hosts = other.hosts;
  isSplit = other.isSplit;
}

/// Those that could have printed the row, whose size is `parts` times its
/// count, or which has none if that is 0. Sets `isCertain` if just one could.
static SmallVector<CollectiveKind>
listPossibleKinds(NcclRow &row, int64_t parts, bool &isCertain) {
  using enum CollectiveKind;
  bool isChecked = !row["check"].empty() && row["check"] != "N/A";
  // Only all-to-all and send-receive have no check in place.
  bool skipsInPlace = isChecked && row["in-place check"] == "N/A";
  bool checksBoth =
      isChecked && !skipsInPlace && !row["in-place check"].empty();
  bool hasColumn = row.contains("redop");
  if (hasColumn && !row["redop"].empty() && row["redop"] != "none") {
    // Send-receive says "sum" too, but its two bandwidths are equal.
    isCertain = parts > 1 ||
                (parts == 1 && (checksBoth || row["algbw"] != row["busbw"]));
    if (parts == 0)
      return {AllReduce, ReduceScatter};
    return {parts > 1 ? ReduceScatter : AllReduce};
  }
  isCertain = parts > 1;
  if (isCertain && skipsInPlace)
    return {AllToAll};
  // Old versions print an error for every test, and a blank "redop" for some.
  bool isOld = StringRef(row["check"]).contains('e');
  if (isCertain && checksBoth && (!isOld || !hasColumn))
    return {AllGather};
  isCertain = false;
  if (hasColumn)
    return {AllGather, AllToAll};
  return {AllGather, AllToAll, AllReduce, ReduceScatter};
}

Expected<CollectiveKind> NcclRun::findKind(NcclRow &row, int64_t parts,
                                           StringRef path,
                                           const Hints &hints) const {
  if (!program.empty())
    return *findCollectiveName(program);
  bool isCertain = false;
  SmallVector<CollectiveKind> possible =
      listPossibleKinds(row, parts, isCertain);
  if (hints.collective && isCertain && possible.front() != hints.collective)
    return makeError("--collective says {0}, but this row is of {1}",
                     stringifyCollectiveKind(*hints.collective),
                     stringifyCollectiveKind(possible.front()));
  if (hints.collective)
    return *hints.collective;
  if (isCertain)
    return possible.front();
  std::optional<CollectiveKind> named =
      findCollectiveName(llvm::sys::path::filename(path));
  if (title && named && title != named)
    named.reset();
  else if (title)
    named = title;
  if (named && llvm::is_contained(possible, *named))
    return *named;
  return makeError(
      "the log does not say which collective this is; give --collective");
}

Expected<Collective> NcclRun::findGroup(const Hints &hints) const {
  int64_t listed = ranks.size(), seen = hosts.size();
  int64_t least = isSplit || ranks.empty() ? listed : *ranks.rbegin() + 1;
  if (hints.ranks && hints.ranks < least)
    return makeError("--ranks is {0}, but the log has {1}", hints.ranks, least);
  if (hints.nodes && hints.nodes < seen)
    return makeError("--nodes is {0}, but the log has {1}", hints.nodes, seen);
  if (!hints.ranks && listed != least)
    return makeError("the list of ranks has gaps; give --ranks and --nodes");
  if (!hints.ranks && !listed && ranksPerProcess < 2)
    return makeError(
        "the log does not list its ranks; give --ranks and --nodes");

  Collective group;
  group.members = hints.ranks ? hints.ranks : listed ? listed : ranksPerProcess;
  group.nodes = hints.nodes                        ? hints.nodes
                : group.members == listed          ? seen
                : group.members == ranksPerProcess ? 1
                                                   : 0;
  if (group.nodes == 0)
    return makeError(
        "the log does not say where its {0} ranks are; give --nodes",
        group.members);
  if (group.members % group.nodes != 0)
    return makeError("{0} ranks do not fill {1} nodes evenly; if the list is "
                     "shortened, give --ranks and --nodes",
                     group.members, group.nodes);
  return group;
}

Error NcclRun::addRow(NcclRow row, StringRef path, const Hints &hints,
                      Measurements &into) {
  NumberParser parser;
  int64_t bytes = parser.parseCount("size", row["size"], 0);
  int64_t count =
      row.contains("count") ? parser.parseCount("count", row["count"], 0) : 0;
  if (bytes == 0)
    return parser.takeError();
  double us = unitUs * parser.parseTime("time", row["time"]);
  // A lost or doubled field shows as a bandwidth that is not size / time.
  double stated = 0, gbPerS = bytes / us / 1e3;
  // Until 2020 some tests gave the bus bandwidth for both, which is up to half.
  bool isBus = row["algbw"] == row["busbw"];
  if (!llvm::to_float(row["algbw"], stated) ||
      !(stated <= 1.1 * gbPerS + 0.011 &&
        stated >= (isBus ? 0.45 : 0.9) * gbPerS - 0.011))
    parser.complain("algbw",
                    llvm::formatv("size / time, which is {0:F2}", gbPerS).str(),
                    row["algbw"]);
  if (Error error = parser.takeError())
    return error;

  bool isRooted = !row["root"].empty() && row["root"] != "-1";
  if (isRooted || (!program.empty() && (!findCollectiveName(program) ||
                                        StringRef(program).ends_with("v")))) {
    ++into.skipped["of other collectives"];
    return Error::success();
  }
  Expected<Collective> group = findGroup(hints);
  if (group && group->members == 1) {
    ++into.skipped["of a single rank"];
    return Error::success();
  }
  int64_t width = getTypeBytes(StringRef(row["type"]).lower());
  int64_t parts = count && width ? bytes / width / count : 0;
  Expected<CollectiveKind> kind = findKind(row, parts, path, hints);
  if (!kind || !group)
    return makeError(
        "{0}", toString(llvm::joinErrors(kind.takeError(), group.takeError())));

  // These two reveal a wrong collective, or a shortened list of ranks.
  bool reducesAll = *kind == CollectiveKind::AllReduce;
  double bus = 0, factor = (1 - 1.0 / group->members) * (reducesAll ? 2 : 1);
  bool hasBus = (reducesAll || !isBus) && llvm::to_float(row["busbw"], bus);
  if (hasBus && std::abs(bus - stated * factor) > 0.021 + 0.005 * bus)
    return makeError("field 'busbw' is {0}, but {1} on {2} ranks gives {3:F2}; "
                     "give --ranks and --nodes, or --collective",
                     row["busbw"], stringifyCollectiveKind(*kind),
                     group->members, stated * factor);
  if (parts > 1 && (reducesAll || parts != group->members))
    return makeError("field 'size' is {0} times its count, which does not suit "
                     "{1} on {2} ranks; give --ranks and --nodes, or "
                     "--collective",
                     parts, stringifyCollectiveKind(*kind), group->members);
  assumesOneProcess = !hints.ranks && ranks.empty();
  hasConfirmedRanks |= parts > 1 || (hasBus && stated >= 1);
  group->kind = *kind;
  group->bytes = bytes;
  into.rows.push_back({path.str(), us, *group});
  return Error::success();
}

Error NcclRun::finish() const {
  if (assumesOneProcess && !hasConfirmedRanks)
    return makeError(
        "the log does not list its ranks; give --ranks and --nodes");
  return Error::success();
}
