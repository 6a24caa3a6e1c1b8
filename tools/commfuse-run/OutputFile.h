//===- OutputFile.h - A file that appears whole or not at all ---*- C++ -*-===//

#ifndef COMMFUSE_TOOLS_RUN_OUTPUTFILE_H
#define COMMFUSE_TOOLS_RUN_OUTPUTFILE_H

#include "Support.h"

namespace commfuse::run {

/// Also through links, and if neither exists yet.
bool isSameFile(const std::string &first, const std::string &second);

class OutputFile {
public:
  /// Throws at once if the file could not be written. Creates nothing yet.
  explicit OutputFile(std::string path);
  OutputFile(const OutputFile &) = delete;
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void commit();

private:
  std::string path, destination, draft;
  FileDescriptor file;
  /// Whether `draft` exists.
  bool hasName = false;
};

} // namespace commfuse::run

#endif // COMMFUSE_TOOLS_RUN_OUTPUTFILE_H
