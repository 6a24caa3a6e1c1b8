//===- Machine.cpp - Measuring the machine at hand ------------------------===//

#include "Machine.h"

#include "commfuse/Support/ScratchFile.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/Program.h"
#include "llvm/TargetParser/Host.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;
using llvm::Error;
using llvm::Expected;
using llvm::formatv;

namespace {
struct Experiment {
  Measurement row;
  std::string size;
  std::string program;
};
} // namespace

/// `body` defines %y.
static std::string makeProgram(int64_t ranks, StringRef arguments,
                               StringRef result, StringRef body) {
  return formatv("module attributes {{commfuse.ranks = {0}} {{\n"
                 "func.func @main({1}) -> {2} {{\n{3}\nreturn %y : {2}\n}\n}\n",
                 ranks, arguments, result, body);
}

static Experiment makeCollective(CollectiveKind kind, int64_t ranks,
                                 int64_t bytes) {
  int64_t chunk = std::max<int64_t>(bytes / 16 / ranks, 1) * 4;
  std::string part = formatv("tensor<{0}xf32>", chunk);
  std::string whole = formatv("tensor<{0}xf32>", chunk * ranks);
  std::string input = kind == CollectiveKind::AllGather ? part : whole;
  std::string result = kind == CollectiveKind::ReduceScatter ? part : whole;
  StringRef operands = kind == CollectiveKind::AllGather   ? "%x dim 0"
                       : kind == CollectiveKind::AllReduce ? "sum %x"
                       : kind == CollectiveKind::AllToAll
                           ? "%x split 0 concat 0"
                           : "sum %x dim 0";
  std::string body =
      formatv("%y = commfuse.{0} {1} over [[{2}]] : {3}{4}",
              stringifyCollectiveKind(kind), operands,
              llvm::iterator_range(llvm::to_vector(llvm::seq(ranks))), input,
              kind == CollectiveKind::AllReduce ? "" : " -> " + result);
  return {{.collective = Collective{kind, ranks, 1, 4.0 * chunk * ranks}},
          formatBytes(bytes),
          makeProgram(ranks, "%x: " + input, result, body)};
}

static Experiment makeCopy(int64_t ranks, int64_t bytes) {
  std::string type = formatv("tensor<{0}xf32>", bytes / 4);
  return {
      {.copiedBytes = static_cast<double>(bytes)},
      formatBytes(bytes),
      makeProgram(ranks, "%x: " + type, type, "%y = arith.negf %x : " + type)};
}

static Experiment makeGemm(int64_t ranks, int64_t side, int64_t width) {
  std::string size = formatv("{0}x{0}x{1}", side, width == 4 ? "f32" : "bf16");
  std::string type = "tensor<" + size + ">";
  double length = side;
  return {
      {.gemm = GemmSize{length, length, length, width, width}},
      size,
      makeProgram(ranks, formatv("%x: {0}, %w: {0}", type).str(), type,
                  formatv("%y = commfuse.gemm %x, %w : ({0}, {0}) -> {0}", type)
                      .str())};
}

/// All ranks compute at once, as they do in a real program.
static std::vector<Experiment> listExperiments(const MachineOptions &options) {
  std::vector<Experiment> experiments;
  for (int64_t bytes = 1024; bytes <= options.maxBytes; bytes *= 4) {
    experiments.push_back(makeCopy(options.ranks, bytes));
    for (CollectiveKind kind :
         {CollectiveKind::AllGather, CollectiveKind::ReduceScatter,
          CollectiveKind::AllReduce, CollectiveKind::AllToAll})
      // On CPUs the library's all-reduce is one of the two below.
      if (options.onGpus || kind != CollectiveKind::AllReduce)
        experiments.push_back(makeCollective(kind, options.ranks, bytes));
    // Not multimem, which the machine may lack.
    for (const Method &method : ArrayRef(kPeerMethods).take_front(2)) {
      experiments.push_back(
          makeCollective(CollectiveKind::AllReduce, options.ranks, bytes));
      experiments.back().row.methods = method;
    }
  }
  int64_t largest = options.onGpus ? 8192 : 1024;
  for (int64_t side = largest / 4; side <= largest; side *= 2)
    for (int64_t width : {2, 4})
      if (side * side * width <= options.maxBytes &&
          (width == 2 || !options.onGpus))
        experiments.push_back(makeGemm(options.ranks, side, width));
  return experiments;
}

/// What `commfuse-run --bench --json` prints.
static Expected<json::Object> bench(const MachineOptions &options,
                                    const Experiment &experiment) {
  ArrayRef<Method> methods = experiment.row.methods;
  std::string algorithm =
      formatv("--all-reduce={0}",
              methods.size() == 1 ? getMethodName(methods.front()) : "library");
  ScratchFile source("mlir"), output("json"), errors("txt");
  if (Error error = source.write(experiment.program))
    return error;
  std::string why;
  if (llvm::sys::ExecuteAndWait(
          options.runner,
          {options.runner, source.path, "--bench", "--json", "--fuse=never",
           algorithm, "--device", options.onGpus ? "cuda" : "cpu"},
          std::nullopt, {StringRef(), output.path.str(), errors.path.str()},
          /*SecondsToWait=*/0, /*MemoryLimit=*/0, &why) != 0)
    return makeError("{0} failed: {1}{2}", options.runner, why, errors.read());
  Expected<json::Value> summary = json::parse(output.read());
  if (!summary)
    return summary.takeError();
  json::Object *fields = summary->getAsObject();
  if (!fields || !(fields->getNumber("median_us") > 0))
    return makeError("{0} gave no time", options.runner);
  if (fields->getBoolean("virtual_ranks") == true)
    return makeError("this machine has fewer than {0} GPUs, so there are no "
                     "links to measure",
                     options.ranks);
  return std::move(*fields);
}

/// A terminal gets one line that is written over, and a log a line a step.
static void showProgress(size_t done, size_t total, const Experiment &next) {
  raw_ostream &out = llvm::errs();
  constexpr size_t kWidth = 24;
  out << formatv("{0}[{1,-24}] {2}/{3} {4}, {5}{6}",
                 out.is_displayed() ? "\r\x1B[K" : "",
                 std::string(kWidth * (done + 1) / total, '#'), done + 1, total,
                 next.row.describe(), next.size,
                 out.is_displayed() && done + 1 < total ? "" : "\n");
}

Error mlir::commfuse::measureMachine(const MachineOptions &options,
                                     Measurements &into) {
  std::vector<Experiment> experiments = listExperiments(options);
  for (auto [done, experiment] : llvm::enumerate(experiments)) {
    showProgress(done, experiments.size(), experiment);
    Expected<json::Object> summary = bench(options, experiment);
    if (!summary) {
      llvm::errs() << "\n";
      return summary.takeError();
    }
    into.addDevice(summary->getString("target").value_or(""));
    Measurement &row = into.rows.emplace_back(experiment.row);
    row.timeUs = *summary->getNumber("median_us");
    row.source = formatv(
        "commfuse-calibrate --measure on {0} ranks of {1}", options.ranks,
        options.onGpus ? summary->getString("gpu").value_or("a GPU")
                       : llvm::sys::getHostCPUName());
  }
  return Error::success();
}
