//===- OutputFile.cpp - Write a file whole or not at all ------------------===//

#include "OutputFile.h"

#include <filesystem>

namespace commfuse::run {

namespace fs = std::filesystem;

OutputFile::OutputFile(std::string given) : path(std::move(given)) {
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(fs::absolute(path), error);
  if (error)
    fail("cannot write ", path, ": ", error.message());
  // Renaming onto a device would replace the device.
  if (fs::exists(resolved) && !fs::is_regular_file(resolved))
    fail("cannot write ", path, ": not a regular file");
  if (access((resolved.parent_path() / ".").c_str(), W_OK) != 0)
    failWithErrno("cannot write ", path);
  destination = resolved;
}

OutputFile::~OutputFile() {
  if (file)
    unlink(draft.c_str());
}

void OutputFile::write(std::span<const std::byte> bytes) {
  if (!file) {
    draft = concat(destination, ".", getpid(), ".tmp");
    file = FileDescriptor(
        open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  }
  if (!file || !file.writeAll(bytes))
    failWithErrno("cannot write ", path);
}

void OutputFile::commit() {
  if (rename(draft.c_str(), destination.c_str()) != 0)
    failWithErrno("cannot write ", path);
  file = FileDescriptor();
}

} // namespace commfuse::run
