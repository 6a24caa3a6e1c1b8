//===- GpuComparison.cpp - Time GPU programs against each other -----------===//
//
// Each function of the first program is timed in every program that has one of
// its name. The programs take turns within one process, so that drifting clocks
// reach all alike. Prints one JSON object.
//
//===----------------------------------------------------------------------===//

#include "Children.h"
#include "RandomData.h"
#include "Ranks.h"
#include "Stopwatch.h"

#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

using namespace commfuse::run;

namespace {

struct Effort {
  int rounds = 9;
  double burstMicroseconds = 20'000;
  bool triesGraphs = false;
};

struct Variant {
  std::span<const CommfuseSignature *const> functions() const {
    const CommfuseProgramInfo &info = *commfuseGetProgramInfo(program.get());
    return {info.functions, static_cast<size_t>(info.functionCount)};
  }

  int ranks() const {
    return link != 0 ? 1 : commfuseGetProgramInfo(program.get())->rankCount;
  }

  std::string name;
  OwnedProgram program;
  /// In GB/s if the peers are emulated, and 0 otherwise.
  double link;
};

/// One variant on one rank.
class Contender {
public:
  Contender(const Variant &variant, CommfuseRankOptions options)
      : variant(variant) {
    options.emulatedLinkGbPerS = variant.link;
    basis = describeBasis(options);
    check(commfuseCreateRank(variant.program.get(), &options, &rank));
  }

  /// Allocates the function's tensors. Returns false if the variant lacks it.
  bool select(std::string_view name) {
    for (void *data : std::exchange(allocations, {}))
      check(commfuseFree(rank, data));
    tensors.clear();
    auto functions = variant.functions();
    auto found = std::ranges::find(functions, name, &CommfuseSignature::name);
    if (found == functions.end())
      return false;
    function = *found;
    for (int i = 0; i < function->argumentCount; ++i)
      fill(allocate(function->arguments[i]));
    for (int i = 0; i < function->resultCount; ++i) {
      if (int table = function->resultUpdates[i]; table >= 0)
        tensors.push_back(tensors[table]);
      else
        allocate(function->results[i]);
    }
    return true;
  }

  void enqueue() const {
    check(commfuseCall(
        rank, function->name, tensors.data(), function->argumentCount,
        tensors.data() + function->argumentCount, function->resultCount));
  }

  /// Records the call, and returns what replays it.
  std::function<void()> capture() const {
    int32_t graph;
    check(commfuseCapture(rank, function->name, tensors.data(),
                          function->argumentCount,
                          tensors.data() + function->argumentCount,
                          function->resultCount, &graph));
    return [rank = rank, graph] { check(commfuseReplay(rank, graph)); };
  }

  const Variant &variant;
  const char *basis;
  CommfuseRank *rank;

private:
  const CommfuseTensor &allocate(CommfuseTensor tensor) {
    check(commfuseAllocate(rank, TensorType::of(tensor).bytes(), &tensor.data));
    allocations.push_back(tensor.data);
    return tensors.emplace_back(tensor);
  }

  /// Repeats one random block, since drawing gigabytes would take most of the
  /// run.
  void fill(const CommfuseTensor &tensor) const {
    constexpr size_t kBlockBytes = 2'000'008;
    TensorType type = TensorType::of(tensor);
    std::vector<std::byte> block(std::min(kBlockBytes, type.bytes()));
    std::seed_seq seed{tensors.size()};
    fillRandomly(type.element, seed, block);
    for (size_t start = 0; start < type.bytes(); start += block.size())
      check(commfuseCopyToDevice(rank, static_cast<char *>(tensor.data) + start,
                                 block.data(),
                                 std::min(block.size(), type.bytes() - start)));
  }

  const CommfuseSignature *function = nullptr;
  /// An embedding table is also its own update, as it would be in training.
  std::vector<CommfuseTensor> tensors;
  std::vector<void *> allocations;
};

nlohmann::json compare(const char *function, std::span<Contender> contenders,
                       Rendezvous::Member &member, bool simulated,
                       Effort effort) {
  // Freeing waits for the whole GPU, so no virtual rank may be in a call.
  member.barrier();
  std::vector<const Contender *> entered;
  for (Contender &contender : contenders)
    if (contender.select(function))
      entered.push_back(&contender);

  std::vector<Stopwatch> watches;
  std::vector<std::string> names;
  for (const Contender *contender : entered) {
    std::vector<std::function<void()>> ways{[=] { contender->enqueue(); }};
    // An emulated link needs the host during each call.
    if (effort.triesGraphs && contender->variant.link == 0)
      ways.push_back(contender->capture());
    for (std::function<void()> &way : ways) {
      watches.emplace_back(member, contender->rank, simulated, std::move(way),
                           effort.burstMicroseconds);
      names.push_back(contender->variant.name);
    }
  }
  for (int round = 0; round < (simulated ? 1 : effort.rounds); ++round)
    for (Stopwatch &watch : watches)
      watch.addBurst();

  nlohmann::json times = nlohmann::json::object();
  for (size_t i = 0; i < watches.size(); ++i) {
    double time = watches[i].medianMicroseconds();
    times[names[i]] = std::min(time, times.value(names[i], time));
  }
  return times;
}

void runRank(const std::vector<Variant> &variants, Effort effort,
             const CommfuseRankOptions &options, Rendezvous::Member &member) {
  std::vector<Contender> contenders;
  nlohmann::json result;
  for (const Variant &variant : variants) {
    const Contender &contender = contenders.emplace_back(variant, options);
    const char *report = commfuseGetReport(contender.rank);
    check(report ? COMMFUSE_OK : COMMFUSE_ERROR);
    nlohmann::json &about = result["variants"][variant.name] =
        nlohmann::json::parse(report);
    about.erase("sim_counters");
    about["basis"] = contender.basis;
  }
  for (const CommfuseSignature *function : variants.front().functions())
    result["median_us"][function->name] =
        compare(function->name, contenders, member,
                options.device == COMMFUSE_SIM, effort);
  for (Contender &contender : contenders)
    check(commfuseDestroyRank(contender.rank));
  if (options.rank == 0)
    std::puts(result.dump().c_str());
}

void benchmark(int argc, char **argv) {
  CLI::App app("Times GPU programs against each other.", "commfuse-bench-gpu");
  std::vector<std::tuple<std::string, std::string, double>> given;
  std::string device = "cuda";
  CommfuseRankOptions options{.structSize = sizeof(options)};
  app.add_option("--variant", given,
                 "A name, a program, and the GB/s of an emulated link or 0")
      ->required();
  app.add_option("--device", device)->check(CLI::IsMember({"cuda", "sim"}));
  app.add_option("--timeout-ms", options.timeoutMs);
  Effort effort;
  app.add_option("--rounds", effort.rounds)->check(CLI::PositiveNumber);
  app.add_option("--burst-us", effort.burstMicroseconds)
      ->check(CLI::PositiveNumber);
  app.add_flag("--graphs", effort.triesGraphs,
               "Also replay each call from a graph, and count the faster way");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success &help) {
    throw Exit{app.exit(help)};
  }

  std::vector<Variant> variants;
  for (auto &[name, path, link] : given)
    variants.push_back({name, openProgram(path), link});
  int ranks = variants.front().ranks();
  for (const Variant &variant : variants)
    if (variant.ranks() != ranks)
      fail(variant.name, " runs on ", variant.ranks(),
           " rank(s), and the first variant on ", ranks);
  options.device = device == "sim" ? COMMFUSE_SIM : COMMFUSE_CUDA;
  options.shareGpu = device == "cuda" && countGpus() < ranks;
  // A graph's branches take hardware queues, of which virtual ranks have few.
  effort.triesGraphs &= !options.shareGpu;
  runRanks(options, ranks,
           std::bind_front(runRank, std::cref(variants), effort));
}

} // namespace

int main(int argc, char **argv) {
  return runTool("commfuse-bench-gpu", [&] { benchmark(argc, argv); });
}
