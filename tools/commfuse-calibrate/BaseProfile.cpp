//===- BaseProfile.cpp - The machine that the measurements are of ---------===//

#include "BaseProfile.h"

#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace mlir::commfuse;
using llvm::Error;
using llvm::Expected;

/// Empty if no built-in profile has its chip's rates.
static StringRef findBuiltIn(StringRef device) {
  std::string lower = device.lower();
  SmallVector<StringRef> words;
  llvm::SplitString(lower, words, " -_");
  auto has = [&](StringRef word) { return llvm::is_contained(words, word); };
  if (has("nvl") || has("mig") || has("rtx"))
    return "";
  if (has("a100") || has("a800"))
    return has("pcie") ? "a100-pcie" : "a100-sxm";
  if (has("h100") || has("h800"))
    return has("pcie") ? "h100-pcie" : "h100-sxm";
  if (has("h200"))
    return "h200-sxm";
  if (has("l40s"))
    return "l40s-pcie";
  return has("b200") ? "b200" : lower == "host" ? "host" : "";
}

Expected<TargetProfile>
mlir::commfuse::loadBaseProfile(StringRef target, StringRef files,
                                const Measurements &measured) {
  StringRef first =
      measured.devices.empty() ? "" : StringRef(*measured.devices.begin());
  StringRef builtIn = findBuiltIn(first);
  for (StringRef other : measured.devices)
    if (builtIn.empty() ? !other.equals_insensitive(first)
                        : findBuiltIn(other) != builtIn)
      return makeError(
          "'{2}' names the GPUs '{0}' and '{1}'; give one "
          "machine's at a time, or choose a table's rows with --gpu",
          first, other, files);
  if (target.empty() && first.empty())
    return makeError("'{0}' names no GPU; give its profile with --target",
                     files);
  if (target.empty() && builtIn.empty())
    return makeError("no built-in profile describes the GPU '{0}'; give the "
                     "nearest with --target",
                     first);
  return TargetProfile::load(target.empty() ? builtIn : target);
}

Error mlir::commfuse::checkSameChip(const TargetProfile &base,
                                    const Measurements &measured) {
  for (StringRef device : measured.devices) {
    if (findBuiltIn(device).empty())
      continue;
    TargetProfile own = cantFail(TargetProfile::load(findBuiltIn(device)));
    if (own.arch != base.arch)
      return makeError("the input is of '{0}', but --target {1} is another "
                       "kind of chip; start from {2}",
                       device, base.name, own.name);
  }
  return Error::success();
}

Expected<int64_t> mlir::commfuse::findRanksPerNode(const TargetProfile &base,
                                                   ArrayRef<Measurement> rows,
                                                   int64_t given) {
  int64_t most = 0;
  bool spansNodes = false;
  for (const Measurement &row : rows) {
    if (!row.collective)
      continue;
    int64_t members = row.collective->members, nodes = row.collective->nodes;
    if (row.assumesOneNode && members > (given ? given : base.ranksPerNode))
      return makeError("'{0}' has {1} ranks, which is more than a node of {2}; "
                       "give --nodes, or a column 'nodes'",
                       row.source, members, base.name);
    most = std::max(most, llvm::divideCeilSigned(members, nodes));
    spansNodes |= nodes > 1;
  }
  if (given && given < most)
    return makeError("--ranks-per-node is {0}, but the input has {1} on a node",
                     given, most);
  // A run need not use all GPUs of its nodes.
  if (!given && spansNodes && most < base.ranksPerNode)
    return makeError("the input has {0} rank(s) on a node, and {1} has {2}; "
                     "give the size of a node with --ranks-per-node",
                     most, base.name, base.ranksPerNode);
  return given ? given : std::max(most, base.ranksPerNode);
}
