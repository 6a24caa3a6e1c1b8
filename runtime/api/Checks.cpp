//===- Checks.cpp - Checks of what callers pass in ------------------------===//

#include "api/Checks.h"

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

  auto sharedOptions() const {
    return std::tie(device, shareGpu, simCollectives, simWithoutMulticast,
                    simSeed, firstEpoch);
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

/// The index of the first of `tensors` that shares a byte with the range.
std::optional<size_t> findOverlap(Address start, size_t bytes,
                                  std::span<const CommfuseTensor> tensors,
                                  const std::vector<VaryingType> &types,
                                  int64_t batch) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    Address other = toAddress(tensors[i].data);
    if (std::max(start, other) <
        std::min(start + bytes, other + types[i].bytes(batch)))
      return i;
  }
  return std::nullopt;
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
  checkRange("firstEpoch", options.firstEpoch, UINT32_MAX);
  if (manifest.forGpu == (options.device == COMMFUSE_CPU))
    fail("the program was compiled for ", manifest.forGpu ? "cuda" : "cpu",
         ", so it runs only on ", manifest.forGpu ? "cuda and sim" : "cpu");
  if (options.shareGpu && options.simCollectives != COMMFUSE_SIM_COPIES)
    fail("NCCL does not serve ranks that share a GPU");
  if (double rate = options.emulatedLinkGbPerS;
      rate != 0 && !(rate > 0 && manifest.forGpu && options.rank == 0))
    fail("an emulated link needs a positive rate, a GPU and rank 0");
}

void checkRanksAgree(const RankSetup &setup) {
  const CommfuseRankOptions &options = setup.options;
  Introduction own{{},
                   options.rank,
                   options.device,
                   options.shareGpu != 0,
                   options.simCollectives,
                   options.simWithoutMulticast != 0,
                   options.simSeed,
                   options.firstEpoch};
  setup.program.manifest.planHash.copy(own.planHash, sizeof(own.planHash) - 1);

  std::vector<Introduction> all = setup.bootstrap.allGather(own);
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

int64_t checkCall(const FunctionSpec &function,
                  std::span<const CommfuseTensor> arguments,
                  std::span<const CommfuseTensor> results) {
  std::optional<int64_t> found;
  checkTensors(function.name, "argument", function.arguments, arguments, found);
  checkTensors(function.name, "result", function.results, results, found);
  int64_t batch = found.value_or(1);
  for (size_t i = 0; i < results.size(); ++i) {
    Address start = toAddress(results[i].data);
    size_t bytes = function.results[i].bytes(batch);
    if (auto other =
            findOverlap(start, bytes, arguments, function.arguments, batch))
      fail("result ", i, " of ", function.name, " overlaps argument ", *other);
    if (auto other = findOverlap(start, bytes, results.first(i),
                                 function.results, batch))
      fail("result ", i, " of ", function.name, " overlaps result ", *other);
  }
  return batch;
}

} // namespace commfuse::runtime
