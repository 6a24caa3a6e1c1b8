//===- TuningFile.cpp - An op's outcome on disk ---------------------------===//

#include "tuning/TuningFile.h"

#include "core/SchemaReader.h"

#include <fstream>
#include <random>

namespace commfuse::runtime {
namespace {

namespace fs = std::filesystem;

constexpr int kTuningVersion = 1;
constexpr size_t kMostTuningBytes = 64 << 10;

fs::path findCacheDirectory() {
  for (auto [variable, within] : {std::pair("COMMFUSE_CACHE_DIR", ""),
                                  {"XDG_CACHE_HOME", "commfuse"},
                                  {"HOME", ".cache/commfuse"}})
    if (const char *value = std::getenv(variable); value && *value)
      return fs::path(value) / within;
  return {};
}

size_t hashJson(const nlohmann::json &value) {
  return std::hash<std::string>()(
      value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
}

} // namespace

TuningFile::TuningFile(const schema::Schedule &schedule, nlohmann::json given,
                       bool exists)
    : schedule(schedule), key(std::move(given)) {
  key["version"] = kTuningVersion;
  if (fs::path directory = findCacheDirectory(); exists && !directory.empty())
    path = directory / "tuning" / concat(std::hex, hashJson(key), ".json");
}

TuningOutcome TuningFile::parse(std::istream &text) const {
  auto file = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  require(file.is_object(), "it is not a JSON object");
  require(file["key"] == key, "it is for another op, machine or version");
  // Only the numbers that were checked as they were written have this hash.
  size_t hash = 0;
  std::vector<uint32_t> batches, winners, rejected;
  SchemaReader reader(file, "it");
  schema::Range places{0, schedule.alternatives.size() - 1};
  reader("max_batches", batches, schema::Range{1, schedule.maxBatch});
  reader("winners", winners, places);
  reader("rejected", rejected, places);
  reader("hash", hash, schema::Range{0, SIZE_MAX});
  require(hash == hashJson({key, batches, winners, rejected}) &&
              batches.size() == winners.size() &&
              winners.size() <= TuningOutcome::kMostWinners,
          "it has changed since it was written");

  TuningOutcome outcome;
  for (size_t i = 0; i < winners.size(); ++i)
    outcome.winners[i] = {batches[i], winners[i]};
  for (uint32_t place : rejected)
    outcome.rejected.set(place);
  return outcome;
}

TuningOutcome TuningFile::read() const {
  std::error_code error;
  if (!fs::exists(path, error))
    return {};
  try {
    require(fs::file_size(path, error) <= kMostTuningBytes,
            "it is not a small file");
    std::ifstream text(path);
    return parse(text);
  } catch (const Error &reason) {
    std::fprintf(stderr, "commfuse: warning: ignoring the tuning file %s: %s\n",
                 path.c_str(), reason.what());
    return {};
  }
}

void TuningFile::write(const TuningOutcome &outcome) const {
  if (path.empty())
    return;
  std::vector<uint32_t> batches, winners, rejected;
  for (auto [maxBatch, alternative] : outcome.winners) {
    if (maxBatch == 0)
      break;
    batches.push_back(maxBatch);
    winners.push_back(alternative);
  }
  nlohmann::json names;
  for (uint32_t place = 0; place < schedule.alternatives.size(); ++place) {
    names.push_back(describeCandidate(schedule.alternatives[place]));
    if (outcome.rejected[place])
      rejected.push_back(place);
  }
  nlohmann::json file{{"key", key},
                      {"candidates", names},
                      {"max_batches", batches},
                      {"winners", winners},
                      {"rejected", rejected},
                      {"hash", hashJson({key, batches, winners, rejected})}};

  // Ranks of several machines may share the directory.
  fs::path draft = concat(path.string(), ".", std::random_device()());
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error && !(std::ofstream(draft) << file.dump(2) << std::endl))
    error = {errno, std::generic_category()};
  if (!error)
    fs::rename(draft, path, error);
  if (!error)
    return;
  std::fprintf(stderr, "commfuse: warning: cannot keep the tuning in %s: %s\n",
               path.c_str(), error.message().c_str());
  fs::remove(draft, error);
}

} // namespace commfuse::runtime
