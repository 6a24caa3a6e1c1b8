//===- Plan.cpp - The decisions about a program ---------------------------===//

#include "commfuse/Pipelines/Plan.h"
#include "commfuse/CostModel/Timeline.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <map>

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;
using llvm::formatv;

using EntriesByFunction = llvm::StringMap<std::vector<Plan::Entry>>;

namespace {
struct DecisionCollector : remark::detail::MLIRRemarkStreamerBase {
  void streamOptimizationRemark(const remark::detail::Remark &remark) override {
    entries[remark.getFunction()].push_back(
        {Decision::fromRemark(remark), remark.getLocation()});
  }

  EntriesByFunction entries;
};
} // namespace

static FailureOr<EntriesByFunction> optimize(ModuleOp module,
                                             const Choices &choices) {
  auto streamer = std::make_unique<DecisionCollector>();
  DecisionCollector &collector = *streamer;
  remark::RemarkCategories categories;
  categories.passed = categories.missed = kRemarkCategory.str();
  PassManager pm(module.getContext());
  buildOptimizePipeline(pm, choices);
  if (failed(remark::enableOptimizationRemarks(
          *module.getContext(), std::move(streamer),
          std::make_unique<remark::RemarkEmittingPolicyAll>(), categories)) ||
      failed(pm.run(module)))
    return failure();
  return std::move(collector.entries);
}

static std::vector<Plan::Entry> inSourceOrder(ArrayRef<Plan::Entry> entries) {
  std::multimap<std::pair<unsigned, unsigned>, const Plan::Entry *> byPlace;
  for (const Plan::Entry &entry : entries) {
    auto place = entry.loc->findInstanceOf<FileLineColLoc>();
    byPlace.emplace(place ? std::pair(place.getLine(), place.getColumn())
                          : std::pair(0U, 0U),
                    &entry);
  }
  std::vector<Plan::Entry> sorted;
  for (const Plan::Entry *entry : llvm::make_second_range(byPlace))
    sorted.push_back(*entry);
  return sorted;
}

FailureOr<Plan> Plan::make(ModuleOp module, const Choices &choices) {
  llvm::Expected<TargetProfile> profile = TargetProfile::load(choices.target);
  if (!profile)
    return emitError(UnknownLoc::get(module.getContext()))
           << toString(profile.takeError());
  FailureOr<EntriesByFunction> entries = optimize(module, choices);
  if (failed(entries))
    return failure();

  CostModel model(*profile);
  Plan plan{profile->name, getNumRanks(module)};
  for (auto function : module.getOps<func::FuncOp>())
    plan.functions.push_back(
        {function.getName().str(), predictUs(function, model),
         predictUs(function, model, Execution::LibraryOnly),
         inSourceOrder((*entries)[function.getName()])});
  return plan;
}

json::Value Plan::toJson() const {
  json::Array described;
  for (const Function &function : functions) {
    json::Array decisions;
    for (const auto &[decision, loc] : function.entries) {
      json::Object alternatives;
      for (const Decision::Alternative &alternative : decision.alternatives)
        alternatives[alternative.choice] = alternative.predictedUs;
      decisions.push_back(
          json::Object{{"kind", decision.kind},
                       {"choice", decision.choice},
                       {"reason", json::fixUTF8(decision.reason)},
                       {"location", json::fixUTF8(describeLocation(loc))},
                       {"alternatives", std::move(alternatives)}});
    }
    described.push_back(
        json::Object{{"name", json::fixUTF8(function.name)},
                     {"time_us", function.timeUs},
                     {"baseline_time_us", function.baselineTimeUs},
                     {"decisions", std::move(decisions)}});
  }
  return json::Object{{"version", 1},
                      {"figures", "predicted"},
                      {"target", target},
                      {"ranks", ranks},
                      {"functions", std::move(described)}};
}

/// Names come from the user, and must not drive the terminal.
static std::string withoutControls(StringRef text) {
  std::string plain = text.str();
  std::replace_if(
      plain.begin(), plain.end(),
      [](char c) { return llvm::isASCII(c) && !llvm::isPrint(c); }, '?');
  return plain;
}

void Plan::print(raw_ostream &out) const {
  out << formatv("Plan for {0} rank{1} of {2}. Every time is a prediction.\n",
                 ranks, ranks == 1 ? "" : "s", withoutControls(target));
  for (const Function &function : functions) {
    out << formatv("\n@{0}: {1:F1} us, against {2:F1} us with library calls in "
                   "sequence\n",
                   withoutControls(function.name), function.timeUs,
                   function.baselineTimeUs);
    for (const auto &[decision, loc] : function.entries) {
      out << formatv("\n  {0,-20} {1,-8} {2}\n", decision.kind, decision.choice,
                     withoutControls(describeLocation(loc)));
      for (const Decision::Alternative &alternative : decision.alternatives)
        out << formatv("    {0,-8} {1,12:F1} us\n", alternative.choice,
                       alternative.predictedUs);
      out << "    why: " << withoutControls(decision.reason) << "\n";
    }
  }
}
