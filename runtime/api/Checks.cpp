//===- Checks.cpp - Checks of what callers pass in ------------------------===//

#include "api/Checks.h"

#include "tuning/Tuner.h"

namespace commfuse::runtime {
namespace {

void checkRange(const char *name, int64_t value, int64_t most) {
  if (value < 0 || value > most)
    fail("the option ", name, " is ", value, ", outside 0 to ", most);
}

/// What all ranks must have in common, and who claims it.
struct Introduction {
  char planHash[129];
  int32_t rank, device, shareGpu, simCollectives, simWithoutMulticast;
  uint64_t simSeed, firstEpoch;
  int64_t simRanksPerNode;
  bool tunes;

  auto sharedOptions() const {
    return std::tie(device, shareGpu, simCollectives, simWithoutMulticast,
                    simSeed, firstEpoch, simRanksPerNode, tunes);
  }
};

std::string describeType(const CommfuseTensor &tensor) {
  constexpr int kMaxPrintedDimensions = 64;
  if (tensor.type < 0 || tensor.type >= std::ssize(kElementTypes) ||
      tensor.dimensionCount < 0 ||
      tensor.dimensionCount > kMaxPrintedDimensions ||
      (!tensor.shape && tensor.dimensionCount != 0))
    return "malformed";
  return TensorType::of(tensor).str();
}

/// The first tensor that varies sets `batch`.
void checkTensors(const std::string &function, const char *role,
                  const std::vector<VaryingType> &types,
                  std::span<const CommfuseTensor> tensors,
                  std::optional<int64_t> &batch) {
  if (tensors.size() != types.size())
    fail(function, " has ", types.size(), " ", role, "(s), not ",
         tensors.size());
  for (size_t i = 0; i < types.size(); ++i) {
    const VaryingType &type = types[i];
    if (type.varies() && !batch)
      batch = type.findBatch(tensors[i]);
    if (!type.matches(tensors[i], batch.value_or(1)))
      fail(role, " ", i, " of ", function, " must be ",
           type.varies() && batch
               ? concat(type.at(*batch).str(), " in a batch of ", *batch)
               : type.str(),
           ", but is ", describeType(tensors[i]));
    if (!tensors[i].data && type.largest.bytes() != 0)
      fail(role, " ", i, " of ", function, " has no data");
    if (toAddress(tensors[i].data) % abi::kTensorAlignment != 0)
      fail(role, " ", i, " of ", function, " is not aligned to ",
           abi::kTensorAlignment, " bytes");
  }
}

void checkOverlaps(const std::string &function, std::span<TensorRange> ranges) {
  std::ranges::sort(ranges, {}, &TensorRange::start);
  // Those that reach furthest so far.
  TensorRange argument{}, result{};
  for (const TensorRange &next : ranges) {
    if (next.start == next.end)
      continue;
    TensorRange other =
        next.start < result.end || !next.isResult ? result : argument;
    if (next.start < other.end) {
      auto [first, second] =
          std::ranges::minmax(other, next, {}, [](const TensorRange &range) {
            return std::pair(range.isResult, range.index);
          });
      fail("result ", second.index, " of ", function, " overlaps ",
           first.isResult ? "result " : "argument ", first.index);
    }
    if (TensorRange &furthest = next.isResult ? result : argument;
        next.end > furthest.end)
      furthest = next;
  }
}

} // namespace

void checkOptions(const Manifest &manifest,
                  const CommfuseRankOptions &options) {
  constexpr int64_t kMaxTimeoutMs = int64_t{1} << 40;
  constexpr int kMaxThreads = 1024;
  checkRange("device", options.device, COMMFUSE_SIM);
  checkRange("rank", options.rank, manifest.ranks - 1);
  checkRange("timeoutMs", options.timeoutMs, kMaxTimeoutMs);
  checkRange("cpuThreads", options.cpuThreads, kMaxThreads);
  checkRange("simCollectives", options.simCollectives,
             COMMFUSE_SIM_NCCL_NO_WINDOWS);
  checkRange("tune", options.tune, COMMFUSE_TUNE_AFRESH);
  checkRange("firstEpoch", options.firstEpoch, UINT32_MAX);
  checkRange("simRanksPerNode", options.simRanksPerNode, abi::kMaxRanks);
  if (options.simRanksPerNode != 0 &&
      options.simCollectives == COMMFUSE_SIM_COPIES)
    fail("simulated nodes need the double of NCCL");
  if (manifest.forGpu() == (options.device == COMMFUSE_CPU))
    fail("the program was compiled for ", manifest.forGpu() ? "cuda" : "cpu",
         ", so it runs only on ", manifest.forGpu() ? "cuda and sim" : "cpu");
  if (options.shareGpu && options.simCollectives != COMMFUSE_SIM_COPIES)
    fail("NCCL does not serve ranks that share a GPU");
  if (double rate = options.emulatedLinkGbPerS;
      rate != 0 && !(rate > 0 && manifest.forGpu() && options.rank == 0))
    fail("an emulated link needs a positive rate, a GPU and rank 0");
}

void checkRanksAgree(const Manifest &manifest,
                     const CommfuseRankOptions &options, Bootstrap &bootstrap) {
  Introduction own{{},
                   options.rank,
                   options.device,
                   options.shareGpu != 0,
                   options.simCollectives,
                   options.simWithoutMulticast != 0,
                   options.simSeed,
                   options.firstEpoch,
                   options.simRanksPerNode,
                   wantsTuning(manifest, options)};
  manifest.planHash.copy(own.planHash, sizeof(own.planHash) - 1);

  std::vector<Introduction> all = bootstrap.allGather(own);
  for (int peer = 0; peer < std::ssize(all); ++peer) {
    if (all[peer].rank != peer)
      fail("place ", peer, " of the all-gather is held by rank ",
           all[peer].rank);
    if (std::strcmp(all[peer].planHash, all[0].planHash) != 0)
      fail("ranks 0 and ", peer, " hold different programs (plans ",
           all[0].planHash, " and ", all[peer].planHash, ")");
    if (all[peer].sharedOptions() != all[0].sharedOptions())
      fail("ranks 0 and ", peer, " differ in options that all must share");
  }
}

int64_t checkTypes(const FunctionSpec &function,
                   std::span<const CommfuseTensor> arguments,
                   std::span<const CommfuseTensor> results) {
  std::optional<int64_t> found;
  checkTensors(function.name, "argument", function.arguments, arguments, found);
  checkTensors(function.name, "result", function.results, results, found);
  return found.value_or(1);
}

void checkApart(const FunctionSpec &function, int64_t batch,
                std::span<const CommfuseTensor> arguments,
                std::span<const CommfuseTensor> results,
                std::vector<TensorRange> &ranges) {
  ranges.clear();
  auto add = [&](const CommfuseTensor &tensor, const VaryingType &type,
                 uint32_t index, bool isResult) {
    Address start = toAddress(tensor.data);
    ranges.push_back({start, start + type.bytes(batch), index, isResult});
  };
  for (size_t i = 0; i < arguments.size(); ++i)
    if (std::optional<size_t> into = function.updatedInto[i];
        !into || results[*into].data != arguments[i].data)
      add(arguments[i], function.arguments[i], i, /*isResult=*/false);
  for (size_t i = 0; i < results.size(); ++i)
    add(results[i], function.results[i], i, /*isResult=*/true);
  checkOverlaps(function.name, ranges);
}

} // namespace commfuse::runtime
