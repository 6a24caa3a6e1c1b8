//===- Tuner.cpp - Checks and times an op's candidates --------------------===//

#include "tuning/Tuner.h"

#include "tuning/Contest.h"

#include <dlfcn.h>
#include <list>

namespace commfuse::runtime {
namespace {

/// The code of the schedule's kernels, less the numbers that LLVM gives their
/// labels and that depend on the other kernels.
size_t hashKernels(const schema::Schedule &schedule, std::string_view ptx) {
  std::string code;
  for (const schema::Alternative &alternative : schedule.alternatives) {
    for (const schema::Step &step : alternative.steps) {
      const auto *dispatch = std::get_if<schema::Dispatch>(&step.primitive);
      size_t start = dispatch
                         ? ptx.find(".entry " + dispatch->kernel.name + "(")
                         : std::string_view::npos;
      if (start == std::string_view::npos)
        continue;
      std::string_view entry =
          ptx.substr(start, ptx.find(".entry ", start + 1) - start);
      for (char next : entry.substr(0, entry.rfind('}')))
        if (!std::isdigit(static_cast<unsigned char>(next)) ||
            !code.ends_with("BB"))
          code += next;
    }
  }
  return std::hash<std::string>()(code);
}

class Tuner {
public:
  Tuner(const RankSetup &setup, Device &device, TrialRunner &runner)
      : setup(setup), bootstrap(setup.bootstrap), device(device),
        runner(runner) {}

  Tuning run() {
    std::set<const schema::Schedule *> seen;
    for (const Op &op : setup.program.manifest.ops)
      if (op.schedule->trial && seen.insert(op.schedule).second)
        lookUp(op);
    if (!pending.empty())
      runner.beginTrials(tuning.verdicts);
    for (size_t number = 1; Entry &entry : pending) {
      say(runner.measuresTime() ? "tuning" : "checking", " op ", number++,
          " of ", pending.size(), ": ", entry.op.describe());
      hold(entry);
    }
    return std::move(tuning);
  }

private:
  struct Entry {
    const Op &op;
    std::vector<size_t> candidates;
    TuningFile file;
    TuningOutcome outcome;
  };

  template <typename... Parts>
  void say(const Parts &...parts) const {
    if (bootstrap.rank == 0)
      std::fprintf(stderr, "commfuse: %s\n", concat(parts...).c_str());
  }

  nlohmann::json makeKey(const Op &op, const std::vector<size_t> &candidates) {
    std::string machine = runner.describeMachine(op);
    // Each rank's machine, and which of the rank's neighbours comes first.
    std::string all;
    for (size_t hash : bootstrap.allGather(std::hash<std::string>()(
             concat(machine, setup.hosts.neighbours().front()))))
      all += concat(hash, " ");
    const char *ptx = setup.program.ptx;
    return {{"op", op.name},
            {"schedule", op.scheduleHash},
            {"kernels", hashKernels(*op.schedule, ptx ? ptx : "")},
            {"cubin", setup.program.manifest.cubinArch},
            {"runnable", candidates},
            {"machine", machine},
            {"topology", std::hash<std::string>()(all)}};
  }

  /// Takes what the ranks' files say, unless two of them differ.
  TuningOutcome agree(const TuningOutcome &own) {
    TuningOutcome common;
    bool isAgreed = true;
    for (const TuningOutcome &other : bootstrap.allGather(own)) {
      common.rejected |= other.rejected;
      if (!other.isComplete())
        continue;
      isAgreed &= !common.isComplete() || common.winners == other.winners;
      common.winners = other.winners;
    }
    for (auto [maxBatch, alternative] : common.winners)
      isAgreed &= maxBatch == 0 || !common.rejected[alternative];
    return isAgreed ? common : TuningOutcome{.rejected = common.rejected};
  }

  void lookUp(const Op &op) {
    const auto &alternatives = op.schedule->alternatives;
    std::vector<size_t> candidates;
    for (size_t place = 0; place < alternatives.size(); ++place)
      if (runner.canRun(op, alternatives[place]))
        candidates.push_back(place);
    // Loading then says what the machine lacks.
    if (std::ranges::none_of(candidates, [&](size_t place) {
          return !alternatives[place].isSpare &&
                 std::cmp_greater_equal(alternatives[place].maxBatch,
                                        op.maxBatch);
        }))
      return;
    bool hasRivals = std::ranges::any_of(
        candidates, [&](size_t place) { return alternatives[place].isRival; });
    if (!hasRivals && candidates.front() == op.schedule->trial->reference)
      return;

    Entry entry{op,
                candidates,
                {*op.schedule, makeKey(op, candidates),
                 setup.options.tune != COMMFUSE_TUNE_AFRESH}};
    TuningOutcome own = entry.file.read();
    entry.outcome = agree(own);
    for (size_t place : candidates)
      if (entry.outcome.rejected[place])
        say("WARNING: ", op.describe(), ": '",
            describeCandidate(alternatives[place]),
            "' has failed its check before, and is not used");
    if (entry.outcome.isComplete()) {
      if (!own.isComplete() || own.rejected != entry.outcome.rejected)
        entry.file.write(entry.outcome);
      return settle(entry, "stored");
    }
    Verdict &verdict = tuning.verdicts[op.schedule] = {.isPending = true};
    for (size_t place : candidates)
      verdict.choices.push_back(
          {&alternatives[place], alternatives[place].maxBatch});
    pending.push_back(std::move(entry));
  }

  void hold(Entry &entry) {
    TrialData data(entry.op, bootstrap.rank, device, runner);
    bool hasRoom = true;
    try {
      data.allocate();
    } catch (const Error &) {
      hasRoom = false;
    }
    if (bootstrap.any({!hasRoom}).front()) {
      say("warning: there is no memory to check ", entry.op.describe(),
          ", so it runs as planned");
      return settle(entry, "skipped");
    }
    Contest contest(setup, entry.op, runner, data, entry.file, entry.candidates,
                    entry.outcome);
    entry.outcome = contest.run();
    entry.file.write(entry.outcome);
    settle(entry, contest.times.empty() ? "checked" : "measured");
    tuning.report.back()["times"] = contest.times;
    // Freeing memory may wait for the other ranks' kernels.
    bootstrap.barrier();
  }

  void settle(const Entry &entry, const char *basis) {
    const Verdict &verdict = tuning.verdicts[entry.op.schedule] =
        entry.outcome.toVerdict(*entry.op.schedule);
    nlohmann::json choices = nlohmann::json::array(), rejected = choices;
    for (auto [alternative, maxBatch] : verdict.choices)
      choices.push_back({{"max_batch", maxBatch},
                         {"candidate", describeCandidate(*alternative)}});
    for (const schema::Alternative *alternative : verdict.rejected)
      rejected.push_back(describeCandidate(*alternative));
    tuning.report.push_back({{"op", entry.op.name},
                             {"location", entry.op.location},
                             {"basis", basis},
                             {"choices", choices},
                             {"rejected", rejected}});
  }

  const RankSetup &setup;
  Bootstrap &bootstrap;
  Device &device;
  TrialRunner &runner;
  std::list<Entry> pending;
  Tuning tuning;
};

} // namespace

std::string identifyLibrary(const void *function) {
  Dl_info library{};
  if (!dladdr(function, &library))
    return "";
  std::error_code ignored;
  std::filesystem::path file =
      std::filesystem::canonical(library.dli_fname, ignored);
  return concat(file.filename().string(), " of ",
                std::filesystem::file_size(file, ignored), " bytes");
}

bool wantsTuning(const Manifest &manifest, const CommfuseRankOptions &options) {
  if (options.emulatedLinkGbPerS != 0 || options.tune == COMMFUSE_TUNE_OFF)
    return false;
  return options.tune != COMMFUSE_TUNE_AUTO || manifest.tunesEverywhere ||
         options.device == COMMFUSE_CUDA;
}

Tuning tune(const RankSetup &setup, Device &device, TrialRunner &runner) {
  if (!wantsTuning(setup.program.manifest, setup.options))
    return {};
  return Tuner(setup, device, runner).run();
}

} // namespace commfuse::runtime
