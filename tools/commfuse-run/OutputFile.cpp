//===- OutputFile.cpp - Write a file whole or not at all ------------------===//

#include "OutputFile.h"

#include <filesystem>

namespace commfuse::run {

namespace fs = std::filesystem;

bool isSameFile(const std::string &first, const std::string &second) {
  std::error_code error;
  if (fs::equivalent(first, second, error))
    return true;
  fs::path resolved = fs::weakly_canonical(fs::absolute(first), error);
  return !error &&
         resolved == fs::weakly_canonical(fs::absolute(second), error);
}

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
  if (hasName)
    unlink(draft.c_str());
}

void OutputFile::write(std::span<const std::byte> bytes) {
  if (!file) {
    draft = concat(destination, ".", getpid(), ".tmp");
    // Without a name, it goes with the process, however that ends.
    file = FileDescriptor(open(fs::path(destination).parent_path().c_str(),
                               O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666));
  }
  // Network file systems have no such files.
  if (!file) {
    file = FileDescriptor(
        open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    hasName = static_cast<bool>(file);
  }
  if (!file || !file.writeAll(bytes))
    failWithErrno("cannot write ", path);
}

void OutputFile::commit() {
  if (!hasName)
    hasName = linkat(AT_FDCWD, concat("/proc/self/fd/", file.get()).c_str(),
                     AT_FDCWD, draft.c_str(), AT_SYMLINK_FOLLOW) == 0;
  if (!hasName || rename(draft.c_str(), destination.c_str()) != 0)
    failWithErrno("cannot write ", path);
  hasName = false;
  file = FileDescriptor();
}

} // namespace commfuse::run
