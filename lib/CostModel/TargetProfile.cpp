//===- TargetProfile.cpp - Reading profiles -------------------------------===//

#include "commfuse/CostModel/TargetProfile.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/ScopedPrinter.h"

using namespace llvm;
using mlir::commfuse::TargetProfile;

namespace {
struct BuiltInProfile {
  StringRef name;
  StringRef json;
};

/// Takes fields out of an object and keeps the first complaint about them.
class FieldReader {
public:
  explicit FieldReader(json::Object fields) : unread(std::move(fields)) {}

  void read(StringRef key, std::string &field) {
    take(key, "a string", field, std::mem_fn(&json::Value::getAsString));
  }

  void read(StringRef key, bool &field) {
    take(key, "true or false", field, std::mem_fn(&json::Value::getAsBoolean));
  }

  template <typename Number>
  void read(StringRef key, Number &field, double least, double most) {
    constexpr bool whole = std::is_integral_v<Number>;
    std::string wanted =
        formatv("a {0}number from {1} to {2}", whole ? "whole " : "",
                print(least), print(most));
    take(key, wanted, field, [&](const json::Value &value) {
      std::optional<double> number = value.getAsNumber();
      bool fits = number && *number >= least && *number <= most &&
                  (!whole || value.getAsInteger());
      return fits ? number : std::nullopt;
    });
  }

  /// Empty if all is well. An unknown field comes first, as it is probably the
  /// missing one misspelt.
  std::string finish() {
    if (unread.empty())
      return complaint;
    StringRef key = json::sortedElements(unread).front()->first;
    return formatv("unknown field '{0}'{1}{2}", key,
                   complaint.empty() ? "" : "; ", complaint);
  }

private:
  static std::string print(double number) {
    return to_string(format("%.10g", number));
  }

  template <typename Field, typename Convert>
  void take(StringRef key, StringRef wanted, Field &field, Convert convert) {
    const json::Value *value = unread.get(key);
    if (!value)
      return complain(formatv("field '{0}' is missing", key));
    if (auto converted = convert(*value))
      field = *converted;
    else
      complain(
          formatv("field '{0}' must be {1}, not {2}", key, wanted, *value));
    unread.erase(key);
  }

  void complain(std::string text) {
    if (complaint.empty())
      complaint = std::move(text);
  }

  json::Object unread;
  std::string complaint;
};
} // namespace

static constexpr BuiltInProfile kBuiltInProfiles[] = {
#include "commfuse/CostModel/BuiltInProfiles.inc"
};

static constexpr StringRef kArchs[] = {"host",  "sm_80",  "sm_86",  "sm_89",
                                       "sm_90", "sm_100", "sm_103", "sm_120"};

static Expected<TargetProfile> parseProfile(StringRef text) {
  text.consume_front("\xEF\xBB\xBF");
  Expected<json::Value> document = json::parse(text);
  if (!document)
    return document.takeError();
  json::Object *fields = document->getAsObject();
  if (!fields)
    return createStringError("a profile must be a JSON object");
  if (int64_t version = fields->getInteger("version").value_or(0);
      version > TargetProfile::kVersion)
    return createStringError(formatv(
        "the profile has version {0}, but this commfuse reads up to {1}",
        version, TargetProfile::kVersion));

  constexpr double kTiny = 1e-6, kHuge = 1e9;
  TargetProfile profile;
  int64_t version;
  FieldReader reader(std::move(*fields));
  reader.read("version", version, 1, TargetProfile::kVersion);
  reader.read("name", profile.name);
  reader.read("arch", profile.arch);
  reader.read("sources", profile.sources);
  reader.read("multiprocessors", profile.multiprocessors, 1, kHuge);
  reader.read("shared_memory_bytes", profile.sharedMemoryBytes, 0, kHuge);
  reader.read("tensor_tflops", profile.tensorTflops, kTiny, kHuge);
  reader.read("f32_tflops", profile.f32Tflops, kTiny, kHuge);
  reader.read("library_gemm_efficiency", profile.libraryGemmEfficiency, kTiny,
              1);
  reader.read("generated_gemm_efficiency", profile.generatedGemmEfficiency,
              kTiny, 1);
  reader.read("memory_gb_per_s", profile.memoryGbPerS, kTiny, kHuge);
  reader.read("launch_us", profile.launchUs, 0, kHuge);
  reader.read("ranks_per_node", profile.ranksPerNode, 1, kHuge);
  reader.read("peer_access", profile.peerAccess);
  reader.read("link_gb_per_s", profile.linkGbPerS, kTiny, kHuge);
  reader.read("link_latency_us", profile.linkLatencyUs, 0, kHuge);
  reader.read("peer_copy_us", profile.peerCopyUs, 0, kHuge);
  reader.read("signal_us", profile.signalUs, 0, kHuge);
  reader.read("network_gb_per_s", profile.networkGbPerS, kTiny, kHuge);
  reader.read("network_latency_us", profile.networkLatencyUs, 0, kHuge);
  if (std::string complaint = reader.finish(); !complaint.empty())
    return createStringError(std::move(complaint));
  if (!is_contained(kArchs, profile.arch))
    return createStringError(
        formatv("field 'arch' names the unsupported chip '{0}'; supported: {1}",
                profile.arch, join(ArrayRef(kArchs), ", ")));
  return profile;
}

Expected<TargetProfile> TargetProfile::load(StringRef nameOrPath) {
  SmallVector<StringRef> names;
  for (const BuiltInProfile &builtIn : kBuiltInProfiles) {
    if (nameOrPath.equals_insensitive(builtIn.name))
      return parseProfile(builtIn.json);
    names.push_back(builtIn.name);
  }
  if (!sys::path::has_extension(nameOrPath) && !nameOrPath.contains('/'))
    return createStringError(
        formatv("unknown target '{0}'; give a JSON file or one of: {1}",
                nameOrPath, join(names, ", ")));

  auto file = MemoryBuffer::getFile(nameOrPath);
  if (!file)
    return createFileError(nameOrPath, file.getError());
  Expected<TargetProfile> profile = parseProfile((*file)->getBuffer());
  if (!profile)
    return createFileError(nameOrPath, profile.takeError());
  return profile;
}
