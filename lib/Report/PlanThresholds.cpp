//===- PlanThresholds.cpp - The all-reduce algorithm for each size --------===//

#include "commfuse/Report/Plan.h"
#include "commfuse/Report/Thresholds.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;
using llvm::formatv;

static constexpr int64_t kLeastBytes = 1 << 10, kMostBytes = 1 << 30;

Thresholds::Thresholds(AllReduceModel reduce, SmallVector<Algorithm> candidates)
    : reduce(reduce), candidates(candidates),
      choices(reduce.chooseForEachSize(candidates, kLeastBytes,
                                       kMostBytes / kLeastBytes)) {}

llvm::Expected<Thresholds> Thresholds::make(MLIRContext *context,
                                            const TargetProfile &profile,
                                            int64_t ranks, bool deterministic) {
  if (ranks < 2 || ranks > 4096)
    return llvm::createStringError("there must be 2 to 4096 ranks, not " +
                                   Twine(ranks));
  context->loadDialect<CommFuseDialect>();
  AllReduceModel reduce{profile, ranks,
                        llvm::divideCeilSigned(ranks, profile.ranksPerNode),
                        Reduction::Sum, BFloat16Type::get(context)};
  SmallVector<Algorithm> candidates = reduce.keepAvailable(
      deterministic ? kDeterministicAlgorithms : ArrayRef(kAlgorithms));
  if (candidates.empty())
    return llvm::createStringError(
        "no deterministic all-reduce can be used: " +
        reduce.explainUnavailable(Algorithm::OneShot));
  return Thresholds(reduce, std::move(candidates));
}

int64_t Thresholds::countMultiprocessors(Exchange exchange) const {
  return std::lround(exchange.share * reduce.profile.multiprocessors);
}

json::Value Thresholds::toJson() const {
  json::Array bands, sizes;
  for (auto [algorithm, limit] :
       llvm::zip_longest(choices.getChoices(), choices.getLimits()))
    bands.push_back(json::Object{{"algorithm", getMethodName(*algorithm)},
                                 {"up_to_bytes", limit}});
  for (int64_t bytes = kLeastBytes; bytes <= kMostBytes; bytes *= 2) {
    json::Object algorithms;
    for (Algorithm algorithm : candidates)
      if (Exchange exchange = reduce.predict(algorithm, bytes);
          std::isfinite(exchange.us))
        algorithms[getMethodName(algorithm)] = json::Object{
            {"time_us", exchange.us}, {"sms", countMultiprocessors(exchange)}};
    sizes.push_back(
        json::Object{{"bytes", bytes},
                     {"choice", getMethodName(choices.select(bytes))},
                     {"algorithms", std::move(algorithms)}});
  }
  return json::Object{{"version", 1},
                      {"figures", "predicted"},
                      {"target", reduce.profile.name},
                      {"ranks", reduce.members},
                      {"thresholds", std::move(bands)},
                      {"sizes", std::move(sizes)}};
}

void Thresholds::print(raw_ostream &out) const {
  out << formatv("All-reduce on {0} ranks of {1}. Every time is a prediction."
                 "\n\n",
                 reduce.members, toPlainText(reduce.profile.name));
  for (auto [algorithm, limit] :
       llvm::zip_longest(choices.getChoices(), choices.getLimits()))
    out << formatv("  {0,-9} {1}\n", getMethodName(*algorithm),
                   limit ? "up to " + formatBytes(*limit)
                   : choices.getLimits().empty() ? "at every size"
                                                 : "above");

  out << formatv("\n{0,9}  {1,-9}", "", "");
  for (Algorithm algorithm : candidates)
    out << formatv(" {0,14}", getMethodName(algorithm));
  out << formatv("\n{0,9}  {1,-9}", "Size", "Choice");
  for (size_t column = 0; column < candidates.size(); ++column)
    out << formatv(" {0,10} {1,3}", "us", "SMs");
  for (int64_t bytes = kLeastBytes; bytes <= kMostBytes; bytes *= 2) {
    out << formatv("\n{0,9}  {1,-9}", formatBytes(bytes),
                   getMethodName(choices.select(bytes)));
    for (Algorithm algorithm : candidates) {
      Exchange exchange = reduce.predict(algorithm, bytes);
      if (std::isinf(exchange.us))
        out << formatv(" {0,10} {0,3}", "-");
      else
        out << formatv(" {0,10:F1} {1,3}", exchange.us,
                       countMultiprocessors(exchange));
    }
  }
  out << "\n";
}
