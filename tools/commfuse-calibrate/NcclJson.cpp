//===- NcclJson.cpp - Measurements from nccl-tests' option -J -------------===//

#include "NcclRun.h"

#include "commfuse/Support/Input.h"

#include "llvm/Support/JSON.h"
#include "llvm/Support/Path.h"

using namespace mlir;
using namespace mlir::commfuse;
namespace json = llvm::json;
using llvm::Error;

/// Empty if `value` is none.
static const json::Object &getObject(const json::Value *value) {
  static const json::Object kEmpty;
  return value && value->getAsObject() ? *value->getAsObject() : kEmpty;
}

/// As the text form prints it. Empty if `object` lacks it.
static std::string printField(const json::Object &object, StringRef key) {
  const json::Value *value = object.get(key);
  if (!value)
    return "";
  if (std::optional<StringRef> text = value->getAsString())
    return text->trim().str();
  return value->getAsNull() ? "N/A" : llvm::formatv("{0}", *value).str();
}

static NcclRun readRun(const json::Object &root, Measurements &into) {
  NcclRun run;
  if (const json::Array *arguments = root.getArray("args");
      arguments && !arguments->empty()) {
    StringRef file = llvm::sys::path::filename(
        arguments->front().getAsString().value_or(""));
    if (file.contains("_perf"))
      run.program = file.split("_perf").first;
  }
  const json::Object &config = getObject(root.get("config"));
  auto count = [&](StringRef key) {
    return std::clamp<int64_t>(config.getInteger(key).value_or(0), 0, 1024);
  };
  run.ranksPerProcess = count("nthreads") * count("ngpus");
  // It lists only the first rank of each process.
  if (const json::Array *devices = config.getArray("devices"))
    for (const json::Value &entry : *devices) {
      const json::Object &device = getObject(&entry);
      into.addDevice(printField(device, "device_info"));
      int64_t first = std::clamp<int64_t>(device.getInteger("rank").value_or(0),
                                          0, INT32_MAX);
      for (int64_t offset :
           llvm::seq(std::min<int64_t>(run.ranksPerProcess, 256)))
        run.addRank(first + offset, device.getInteger("group").value_or(0),
                    printField(device, "hostname"));
    }
  return run;
}

Error mlir::commfuse::readNcclJson(StringRef path, StringRef text,
                                   const Hints &hints, Measurements &into) {
  if (Error error = checkNesting(text))
    return createFileError(path, std::move(error));
  llvm::Expected<json::Value> parsed = json::parse(text);
  if (!parsed)
    return createFileError(path, parsed.takeError());
  const json::Object &root = getObject(&*parsed);
  const json::Array *results = root.getArray("results");
  if (!results)
    return makeError("'{0}' is JSON, but lacks the 'results' of nccl-tests",
                     path);
  NcclRun run = readRun(root, into);
  for (auto [index, entry] : llvm::enumerate(*results)) {
    const json::Object &result = getObject(&entry);
    const json::Object &timing = getObject(result.get("out_of_place"));
    NcclRow row = {{"time", printField(timing, "time")},
                   {"algbw", printField(timing, "alg_bw")},
                   {"busbw", printField(timing, "bus_bw")},
                   {"check", printField(timing, "nwrong")},
                   {"in-place check",
                    printField(getObject(result.get("in_place")), "nwrong")}};
    for (StringRef key : {"size", "count", "type", "redop", "root"})
      if (result.get(key))
        row[key] = printField(result, key);
    if (Error error = run.addRow(std::move(row), path, hints, into))
      return createFileError(llvm::formatv("{0}, results[{1}]", path, index),
                             std::move(error));
  }
  if (Error error = run.finish())
    return createFileError(path, std::move(error));
  return Error::success();
}
