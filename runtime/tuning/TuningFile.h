//===- TuningFile.h - An op's outcome on disk -------------------*- C++ -*-===//

#ifndef COMMFUSE_RUNTIME_TUNING_TUNINGFILE_H
#define COMMFUSE_RUNTIME_TUNING_TUNINGFILE_H

#include "tuning/Outcome.h"

#include <filesystem>
#include <nlohmann/json.hpp>

namespace commfuse::runtime {

/// Neither method fails: a file only saves time.
class TuningFile {
public:
  /// `key` holds all that the outcome depends on. Unless it `exists`, the file
  /// is always empty.
  TuningFile(const schema::Schedule &schedule, nlohmann::json key, bool exists);

  /// Empty if there is no file. Warns of one that is damaged or foreign.
  TuningOutcome read() const;
  /// Replaces the file at once, or warns.
  void write(const TuningOutcome &outcome) const;

private:
  TuningOutcome parse(std::istream &text) const;

  const schema::Schedule &schedule;
  nlohmann::json key;
  std::filesystem::path path;
};

} // namespace commfuse::runtime

#endif // COMMFUSE_RUNTIME_TUNING_TUNINGFILE_H
