//===- commfuse-calibrate.cpp - Fits a target profile to measurements -----===//

#include "BaseProfile.h"
#include "Fit.h"
#include "Machine.h"
#include "Report.h"
#include "Version.h"

#include "commfuse/Support/Input.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace cl = llvm::cl;
using llvm::Error;
using llvm::Expected;

namespace {
/// The options, and the steps that read them.
struct Calibration {
  cl::OptionCategory category{"commfuse options"};
  cl::list<std::string> inputs{cl::Positional, cl::cat(category),
                               cl::desc("[NCCL-TESTS.log|.json|TABLE.csv]...")};
  cl::opt<std::string> output{"o", cl::value_desc("FILE.json"),
                              cl::desc("The profile to write"),
                              cl::cat(category)};
  cl::opt<std::string> target{
      "target", cl::value_desc("NAME|FILE.json"), cl::cat(category),
      cl::desc("The profile to start from (default: the input's GPU)")};
  cl::opt<std::string> name{
      "name", cl::desc("Of the new profile (default: the file's)"),
      cl::cat(category)};
  cl::opt<bool> check{"check",
                      cl::desc("Only compare the target with the measurements"),
                      cl::cat(category)};
  cl::opt<bool> asJson{"json", cl::desc("Print the errors as JSON"),
                       cl::cat(category)};
  cl::opt<std::string> collective{
      "collective", cl::desc("What a log timed, if it does not say"),
      cl::cat(category)};
  cl::opt<unsigned> ranks{"ranks",
                          cl::desc("Of a log, or to measure with (default: 2)"),
                          cl::cat(category)};
  cl::opt<unsigned> nodes{"nodes", cl::desc("That a log's ranks are on"),
                          cl::cat(category)};
  cl::opt<unsigned> ranksPerNode{
      "ranks-per-node", cl::cat(category),
      cl::desc("The GPUs in a node, if the runs have used fewer")};
  cl::opt<std::string> gpu{
      "gpu", cl::desc("Take only the rows of a CSV file with this GPU"),
      cl::cat(category)};
  cl::opt<bool> measure{"measure", cl::desc("Time this machine"),
                        cl::cat(category)};
  cl::opt<std::string> device{
      "device", cl::value_desc("cpu|cuda"), cl::init("cpu"),
      cl::desc("What to measure (default: cpu)"), cl::cat(category)};
  cl::opt<uint64_t> maxBytes{
      "max-bytes", cl::cat(category),
      cl::desc(
          "The largest message to measure (default: 16 MiB, 256 on GPUs)")};

  Error readFile(StringRef path, const Hints &hints, Measurements &into) {
    Expected<std::string> bytes = readInput(path, kMostMeasurementBytes);
    if (!bytes)
      return llvm::createFileError(path, bytes.takeError());
    return readMeasurements(path, *bytes, hints, into);
  }

  Error measureHere(const char *argv0, Measurements &into) {
    if (device != "cpu" && device != "cuda")
      return makeError("--device must be cpu or cuda, not '{0}'",
                       device.getValue());
    bool onGpus = device == "cuda";
    uint64_t most =
        maxBytes.getNumOccurrences() ? maxBytes : (onGpus ? 256 : 16) << 20;
    if (most < 1024 || most > uint64_t{1} << 34)
      return makeError("--max-bytes must be from 1024 to 2^34");
    if (ranks.getNumOccurrences() && (ranks < 2 || ranks > 4096))
      return makeError("--ranks must be from 2 to 4096");
    SmallString<128> runner(llvm::sys::fs::getMainExecutable(argv0, &category));
    llvm::sys::path::remove_filename(runner);
    llvm::sys::path::append(runner, "commfuse-run");
    return measureMachine({runner.str().str(), onGpus, ranks ? ranks : 2,
                           static_cast<int64_t>(most)},
                          into);
  }

  Error gather(const char *argv0, Measurements &into) {
    Hints hints{findCollectiveName(collective), ranks, nodes, gpu};
    if (!collective.empty() && !hints.collective)
      return makeError("--collective must be all_gather, reduce_scatter, "
                       "all_reduce or all_to_all");
    for (const std::string &path : inputs)
      if (Error error = readFile(path, hints, into))
        return error;
    if (measure)
      return measureHere(argv0, into);
    if (!into.rows.empty())
      return Error::success();
    std::string why;
    for (const auto &[reason, count] : into.skipped)
      why += llvm::formatv("; {0} row(s) are {1}", count, reason);
    return makeError("no usable measurements in {0}{1}",
                     llvm::join(inputs, ", "), why);
  }

  Expected<TargetProfile> calibrate(TargetProfile base,
                                    const Measurements &measured) {
    if (Error error = checkSameChip(base, measured))
      return error;
    Expected<int64_t> perNode =
        findRanksPerNode(base, measured.rows, ranksPerNode);
    if (!perNode)
      return perNode.takeError();
    llvm::SetVector<StringRef> sources;
    for (const Measurement &row : measured.rows)
      sources.insert(row.source);
    TargetProfile profile = fitProfile(base, measured.rows);
    profile.ranksPerNode = *perNode;
    profile.name = llvm::json::fixUTF8(
        name.empty() ? llvm::sys::path::stem(output) : StringRef(name));
    profile.sources = {"the profile " + base.name};
    llvm::append_range(profile.sources,
                       llvm::map_range(sources, llvm::json::fixUTF8));
    return profile;
  }

  Error run(const char *argv0) {
    if (inputs.empty() && !measure)
      return makeError(
          "give the output of nccl-tests, a CSV file or --measure");
    if (output.empty() != check)
      return makeError(
          "give either -o FILE.json to write a profile, or --check");
    if (Error error = llvm::joinErrors(checkSparesInputs(output, inputs),
                                       checkSparesInputs(output, target)))
      return error;
    if (ranksPerNode > 4096)
      return makeError("--ranks-per-node must be at most 4096");
    Measurements measured;
    if (Error error = gather(argv0, measured))
      return error;
    Expected<TargetProfile> profile =
        loadBaseProfile(target, llvm::join(inputs, ", "), measured);
    if (!profile)
      return profile.takeError();
    for (const Measurement &row : measured.rows)
      if (std::isinf(row.predictUs(*profile)))
        return makeError("'{0}' timed {1}, which {2} cannot run", row.source,
                         row.describe(), profile->name);

    if (!check) {
      profile = calibrate(*profile, measured);
      if (!profile)
        return profile.takeError();
      if (Error error = llvm::writeToOutput(output, [&](raw_ostream &out) {
            profile->print(out);
            return Error::success();
          }))
        return error;
    }
    raw_ostream &out = output == "-" ? llvm::errs() : llvm::outs();
    if (asJson)
      out << llvm::formatv("{0:2}\n", describeErrors(*profile, measured));
    else
      printErrors(*profile, measured, out);
    if (!check && !asJson)
      out << "Wrote " << output << ", starting from "
          << profile->sources.front() << ".\n";
    return Error::success();
  }
};
} // namespace

extern "C" int commfuseCalibrateMain(int argc, char **argv) {
  llvm::InitLLVM llvmScope(argc, argv);
  Calibration calibration;
  setVersionPrinter();
  cl::HideUnrelatedOptions(calibration.category);
  cl::ParseCommandLineOptions(
      argc, argv, "Fits a target profile to measurements of a machine\n");
  llvm::ExitOnError("error: ")(calibration.run(argv[0]));
  return EXIT_SUCCESS;
}
